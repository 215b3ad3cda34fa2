import pytest
import torch
import transformers

from draftline.kernels.cpu import sampling as reference
from draftline.kernels.gpu.logits import sampling
from draftline.kernels.records import SamplingState
from tests.support.kernel_inputs import ints, moved

SETTINGS = [
    (1, 0, 1),
    (0.7, 40, 1),
    (1, 0, 0.9),
    (0.6, 20, 0.95),
    (1.5, 3000, 0.8),
    (1, 1, 1),
    (2, 0, 1e-9),
    (0, 5, 0.5),
]
"""Temperature, top-k and top-p."""


def masked(logits, kept):
    return logits.index_fill(0, torch.randperm(len(logits))[kept:], -torch.inf)


def best_in_one_lane(vocab):
    logits = torch.randn(vocab)
    logits[:: sampling._LANES] += 12
    return logits


ROWS = {
    "peaked": lambda vocab: -2 * (1 + torch.randperm(vocab)).log(),
    "long tail": lambda vocab: 3 * torch.randn(vocab),
    "flat": lambda vocab: 0.05 * torch.randn(vocab),
    "rounded": lambda vocab: torch.randn(vocab).round(),
    "equal": torch.zeros,
    "guided": lambda vocab: masked(torch.randn(vocab), 7),
    "half masked": lambda vocab: masked(torch.randn(vocab), vocab // 2 + 1),
    "one lane": best_in_one_lane,
}


def state_of(settings, min_p=0.0):
    temperature, top_k, top_p = zip(*settings, strict=True)
    keys, min_ps = torch.arange(len(settings)) * 7919 - 2**62, torch.full((len(settings),), min_p)
    return SamplingState(torch.tensor(temperature).float(), ints(top_k), torch.tensor(top_p).float(), min_ps, keys)


def perturbed(logits, state, slots):
    logits, *arguments = moved((logits, state, slots, 3 * slots))
    sampling.perturb(logits, *arguments)
    return logits.cpu()


def check(logits, settings, min_p=0.0):
    state, slots = state_of(settings, min_p), ints(range(len(settings)))
    untruncated = logits.clone()
    reference.perturb(untruncated, state_of([(each[0], 0, 1) for each in settings]), slots, 3 * slots)
    rows = zip(logits, perturbed(logits, state, slots), untruncated, settings, strict=True)
    for row, actual, noisy, (temperature, top_k, top_p) in rows:
        if not temperature:
            assert torch.equal(actual, row)
            continue
        kept = actual > -torch.inf
        # Rounding may move the mass a little, and the boundary with it.
        margins = (-2e-6, 2e-6) if top_p < 1 else (0, 0)
        least, most = (
            reference.truncate(row.double(), temperature, top_k, top_p + margin, min(min_p * scale, 1)).isfinite()
            for margin, scale in zip(margins, (1 + 1e-5, 1 - 1e-5), strict=True)
        )
        assert (least <= kept).all() and (kept <= most).all(), (temperature, top_k, top_p)
        assert torch.equal(kept, row >= row[kept].min())
        torch.testing.assert_close(actual[kept], noisy[kept], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(
    "vocab", [1, 50, 20011, *(pytest.param(size, marks=pytest.mark.gpu) for size in (49280, 262144))]
)
def test_the_kept_tokens_are_those_of_the_reference(kind, vocab):
    torch.manual_seed(vocab)
    check(torch.stack([ROWS[kind](vocab) for _ in SETTINGS]), SETTINGS)


@pytest.mark.parametrize("min_p", [1e-30, 0.05, 1.0])
def test_min_p_keeps_the_tokens_that_transformers_keeps(min_p):
    torch.manual_seed(0)
    logits = torch.stack([ROWS["long tail"](3000) for _ in SETTINGS])
    check(logits, SETTINGS, min_p)
    warpers = transformers.TemperatureLogitsWarper(1.5), transformers.TopPLogitsWarper(0.9)
    expected = transformers.LogitsProcessorList([*warpers, transformers.MinPLogitsWarper(min_p)])(None, logits)
    assert torch.equal(reference.truncate(logits, 1.5, 0, 0.9, min_p).isfinite(), expected.isfinite())


def test_a_large_flat_vocabulary():
    torch.manual_seed(0)
    check(torch.randn(1, 262144), [(1, 100000, 0.9)])


def test_extreme_settings():
    torch.manual_seed(0)
    settings = [(1e-30, 0, 0.5), (3e38, 0, 0.5), (1, 4999, 1), (1, 5000, 1), (1, 0, 1 - 2**-24)]
    check(torch.stack([masked(torch.randn(5000), 4000) for _ in settings]), settings)


def test_a_row_has_the_same_bits_alone_and_among_others(monkeypatch):
    monkeypatch.setattr(sampling, "_PROCESSORS", 1)  # So that programs take several rows, as in a large batch.
    torch.manual_seed(0)
    logits, state = torch.randn(70, 5000), state_of(SETTINGS)
    slots = ints([len(SETTINGS) - 1] * 70)
    slots[[0, 1, 3, 33, 66, 69]] = ints([2, 0, 4, 1, 3, 2])
    together = perturbed(logits, state, slots)
    for index, slot in enumerate(slots):
        alone = perturbed(logits[index, None], state, slot[None])[0] if state.temperature[slot] else logits[index]
        assert torch.equal(together[index], alone)


@pytest.mark.parametrize("filler", [torch.nan, torch.inf, -torch.inf])
def test_a_row_of_padding_ends_and_harms_no_other(filler):
    torch.manual_seed(0)
    logits, state, slots = torch.randn(3, 2000), state_of(SETTINGS), ints([3, 3, 3])
    logits[0], logits[1, ::2] = filler, filler
    assert torch.equal(perturbed(logits, state, slots)[2:], perturbed(logits[2:], state, slots[2:]))
