"""What LoRA adapters add to a product."""

from collections import defaultdict

import torch

from draftline.kernels.adapters import MOST_MODULES, RANK_STEP, Adapters, Origins
from draftline.kernels.records import Stream


def lora_addend(inputs: Stream | torch.Tensor, origins: Origins, adapters: Adapters) -> torch.Tensor:
    """B(Ax) for each row, by its own adapter, as `Linear.addend`."""
    x = inputs.values if isinstance(inputs, Stream) else inputs
    addend = torch.full((len(x), len(origins.sources)), -0.0)
    for module in range(origins.modules):
        (columns,) = torch.where(origins.sources % MOST_MODULES == module)
        outputs = origins.sources[columns] // MOST_MODULES
        for (start, rank), rows in _rows_by_place(adapters, origins.first_module + module).items():
            end = start + rank * x.shape[1]
            a, b = adapters.weights[start:end].view(rank, -1), adapters.weights[end:].unfold(0, rank, rank)[outputs]
            addend[torch.tensor(rows)[:, None], columns] = (x[rows] @ a.T).float() @ b.T.float()
    return addend


def _rows_by_place(adapters: Adapters, module: int) -> dict[tuple[int, int], list[int]]:
    found: dict[tuple[int, int], list[int]] = defaultdict(list)
    for rows, (start, steps) in zip(adapters.tile_rows.tolist(), adapters.places[:, module].tolist(), strict=True):
        if steps and rows[0] >= 0:
            found[start * RANK_STEP, steps * RANK_STEP] += [row for row in rows if row >= 0]
    return found
