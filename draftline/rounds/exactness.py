"""The check at start that a row's logits have the same bits alone as in a batch, on this GPU and with this model."""

import time
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE, Layout, Recurrence, Rows, Runs, upload
from draftline.models.cache import KVCache
from draftline.models.decoder import Decoder, NativeDecoder

_POSITIONS = 1500
"""Enough to reach the first of attention's segments that has several spans."""
_PASSES = {
    "alone": [1],
    "among drafts": [6],
    "in a batch of 24": [1] * 24,
    "in a batch of 8 with drafts": [6] * 8,
    "in a batch of 100": [1] * 100,
    "in a short prefill": [250],
}
"""The lengths of each one's runs. Between them they take the kernels and tiles that few and many rows do."""


class Exactness(NamedTuple):
    holds: bool | None
    """None where it is not promised, or could not be checked."""
    finding: str


def check_exactness(decoder: Decoder, cache: KVCache, capacity: int) -> Exactness:
    table = decoder.table
    if not (table.is_cuda and table.itemsize == 2 and isinstance(decoder, NativeDecoder)):
        return Exactness(None, "exactness is promised only for native models on a GPU in 16 bits")
    started, name = time.monotonic(), torch.cuda.get_device_name(table.device)
    if (differing := _differing_passes(decoder, cache, capacity)) is None:
        return Exactness(None, "exactness is unchecked: the model overflowed on random tokens; try --dtype bfloat16")
    if differing:
        return Exactness(
            False,
            f"exactness does not hold on this {name}: a row's logits in a prefill differ from those "
            f"{', '.join(differing)}. Drafts and other requests may change an answer at a near-tie",
        )
    return Exactness(True, f"exactness holds on this {name} (checked in {time.monotonic() - started:.2f} s)")


def _differing_passes(decoder: Decoder, cache: KVCache, capacity: int) -> list[str] | None:
    """Prefills a text, then repeats a piece of its end in each of the other ways. None if the logits overflow."""
    device, is_hybrid = decoder.table.device, decoder.cache_shape.recurrent is not None
    length = min(_POSITIONS, capacity, min(cache.entries.shape[2], cache.sliding_entries.shape[2]) - PAGE)
    ids = upload(torch.randint(len(decoder.table), (length,), generator=torch.Generator().manual_seed(0)), device)
    positions, rope = upload(range(length), device), decoder.make_rope(length)
    block_table = upload([range(1, 1 - (-length // PAGE))], device)

    def logits(start: int, runs: Sequence[int], most_rows: int) -> torch.Tensor:
        own = positions[start : start + sum(runs)].clone()
        rows = Rows(torch.zeros_like(own), own, own, ids[start : start + len(own)].clone())
        # A recurrent state takes a sequence's rows in one run.
        layout = Layout(rows, Runs([len(own)] if is_hybrid else list(runs), device), rope.table, block_table, memo={})
        layout = layout._replace(sliding_rope=rope.sliding_table)
        if is_hybrid:
            layout.runs.whole_starts()
            layout = layout._replace(recurrence=Recurrence(*(upload([n], device) for n in (start, length + 1, 0, 0))))
        embedded = kernels_for(device).lookup(decoder.table, rows.ids, scale=decoder.embedding_scale)
        hidden = decoder.forward(embedded, layout, cache, feature_layers=())[-1][-most_rows:]
        out = hidden.new_empty(len(hidden), len(decoder.table), dtype=torch.float32)
        return decoder.logits(hidden, out).view(torch.int32)

    ends = [end for end in accumulate(map(sum, _PASSES.values())) if end < length]
    expected, first = logits(0, [length], ends[-1]), length - ends[-1]
    if not expected.view(torch.float32).max() < torch.inf:  # NaNs would match whatever the kernels did.
        return None
    if is_hybrid:  # Its state cannot go back.
        logits(0, [first], 1)
    return [
        name
        for (name, runs), end in zip(_PASSES.items(), ends, strict=False)
        if not torch.equal(logits(first + end - sum(runs), runs, end), expected[end - sum(runs) : end])
    ]
