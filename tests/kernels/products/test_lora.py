import pytest
import torch

from draftline.kernels.adapters import MOST_MODULES, RANK_STEP, Origins, group_rows
from tests.support.kernel_inputs import assert_close, cpu, gpu, ints, moved, random_norm

RANKS = [[16, 16, 16, 16, 16], [0, 32, 0, 16, 0], [48, 0, 16, 0, 48]]
"""By adapter and module."""


class Pool:
    """The product joins the modules from 1 on, and shuffles their outputs."""

    def __init__(self, inputs, outputs, dtype):
        self.matrices, parts, places = {}, [], torch.zeros(1 + len(RANKS), 5, 2, dtype=torch.int32)
        for adapter, ranks in enumerate(RANKS, start=1):
            for module, (rank, count) in enumerate(zip(ranks, [8, *outputs], strict=False)):
                a, b = (torch.randn(rank, inputs) / inputs**0.5).to(dtype), torch.randn(count, rank).to(dtype)
                places[adapter, module] = ints([sum(map(len, parts)), rank]) // RANK_STEP
                self.matrices[adapter, module] = a, b
                parts += [a.flatten(), b.flatten()]
        self.places, self.weights, self._order = places, torch.cat(parts), torch.randperm(sum(outputs))
        sources = torch.cat([torch.arange(count) * MOST_MODULES + module for module, count in enumerate(outputs)])
        self.origins = Origins(1, len(outputs), sources[self._order].int())

    def expected(self, rows, numbers):
        def row_of(row, number):
            pairs = [self.matrices[number, 1 + module] for module in range(self.origins.modules)]
            return torch.cat([b.float() @ (a.float() @ row.float()) for a, b in pairs])[self._order]

        zeros = torch.zeros(len(self._order))
        return torch.stack([row_of(row, n) if n else zeros for row, n in zip(rows, numbers.tolist(), strict=True)])

    def on_gpu(self, numbers):
        return moved(self.origins), group_rows(*moved((numbers, self.places, self.weights)), 3)


@pytest.mark.parametrize("count", [1, 5, 40, 257])
@pytest.mark.parametrize("seed", range(3))
def test_each_row_lies_in_one_tile_with_its_adapters_places(count, seed):
    torch.manual_seed(seed)
    numbers, places = torch.randint(1 + 4 * seed, (count,)).int(), torch.arange(9 * 2).view(9, 1, 2).int()
    adapters = group_rows(numbers, places, torch.empty(0), 1)
    tiles, _ = torch.where(adapters.tile_rows >= 0)
    rows = adapters.tile_rows[adapters.tile_rows >= 0]
    assert sorted(rows.tolist()) == list(range(count))
    assert torch.equal(adapters.places[tiles], places[numbers[rows]])
    assert (adapters.tile_rows[tiles, 0] >= 0).all()


FOR_CUDA = [(37, 320, (72, 24, 44)), (1, 64, (4,)), (100, 576, (200, 100, 6, 6)), (700, 256, (128, 128))]


@pytest.mark.parametrize(
    ("count", "inputs", "outputs"),
    [(37, 300, (70, 24, 40)), (258, 40, (30,)), *(pytest.param(*sizes, marks=pytest.mark.gpu) for sizes in FOR_CUDA)],
)
def test_the_addend_is_each_rows_own_adapters(dtype, count, inputs, outputs):
    pool, numbers = Pool(inputs, outputs, dtype), (1 + torch.randperm(count).int()) % 4
    rows, norm = 3 * torch.randn(count, inputs), random_norm(inputs)
    stream = cpu.enter(rows, norm, dtype)
    expected = pool.expected(stream.values, numbers)
    origins, adapters = pool.on_gpu(numbers)
    # In turn, as in a pass: each leaves zeros for the next to sum into.
    given = gpu.enter(*moved((rows, norm)), dtype), *[moved(stream.values)] * 2
    found = [gpu.lora_addend(each, origins, adapters).cpu() for each in given]
    for addend in [*found, cpu.lora_addend(stream, pool.origins, group_rows(numbers, pool.places, pool.weights, 3))]:
        assert_close(addend, expected, dtype)
        assert (addend[numbers == 0].view(torch.int32) == -(2**31)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("inputs", [4480, 4488], ids=["in CUDA on Hopper", "in Triton"])
def test_a_row_has_the_same_bits_among_any_number(dtype, inputs):
    torch.manual_seed(0)
    pool, numbers = Pool(inputs, (960, 320, 320), dtype), torch.randint(4, (700,)).int()
    rows, norm = moved((3 * torch.randn(700, inputs), random_norm(inputs)))

    def addend(count):
        grouped = pool.on_gpu(numbers[:count])
        torch.cuda.synchronize()  # Stands for a pass's `lookup`.
        return gpu.lora_addend(gpu.enter(rows[:count], norm, dtype), *grouped)

    expected = addend(700)
    for count in (1, 7, 33, 65, 256, 257):
        assert torch.equal(addend(count), expected[:count]), count
