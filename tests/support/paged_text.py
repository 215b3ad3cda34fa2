"""One sequence's queries, keys and values, and any pass over its rows."""

from contextlib import contextmanager

import torch

from draftline.kernels.gpu.attention.segments import GROWTH_SHIFT, SHORT_SEGMENTS, SPAN
from draftline.kernels.gpu.fp8 import as_codes
from draftline.kernels.records import FP8, PAGE, LayerCache, Layout, PackedRuns, Rows, Runs, cache_cells
from tests.support.kernel_inputs import DEVICE, gpu

SCALE = 0.11


def cuts(below):
    """The first key of each segment but the first."""
    spans = (n + (max(n - SHORT_SEGMENTS.value, 0) ** 2 >> GROWTH_SHIFT.value) for n in range(1, below))
    return [span * SPAN.value for span in spans if span * SPAN.value < below]


class PagedText:
    """Slot 0 has the text on shuffled pages. All other cells hold NaN."""

    def __init__(
        self, length, heads, kv_heads, head_size, dtype, value_size=None, scratch=2**24, window=None, fp8=False
    ):
        """With `value_size`, so many of a key's first features are its value."""
        torch.manual_seed(0)
        pages = length // PAGE + 8
        self.table = (1 + torch.randperm(pages, device=DEVICE).int())[None]
        # Sharp scores, so that the running maximum moves often.
        self.queries = (3 * torch.randn(length, heads, head_size, device=DEVICE)).to(dtype)
        self.entries = torch.randn(2, length, kv_heads, head_size, device=DEVICE).to(dtype)
        self.paged = torch.full((2, (pages + 1) * PAGE, kv_heads, head_size), torch.nan, dtype=dtype, device=DEVICE)
        if fp8:
            self.entries, self.paged = self.entries.to(FP8).to(dtype), self.paged.to(FP8)
        self.value_size, self.window = value_size, window
        self.cache = LayerCache(*self._keys_and_values(self.paged), torch.full((scratch,), torch.nan, device=DEVICE))
        self.store(range(length), self.entries)

    def _keys_and_values(self, entries):
        return entries[0], entries[0, ..., : self.value_size] if self.value_size else entries[1]

    def store(self, positions, entries):
        positions = torch.tensor(positions, dtype=torch.int64, device=DEVICE)
        cells = cache_cells(self.table, torch.zeros_like(positions), positions)
        as_codes(self.paged)[:, cells] = as_codes(torch.as_tensor(entries, device=DEVICE).to(self.paged.dtype))

    def layout(self, runs, packed=False):
        """`runs` are ranges of positions."""
        positions = torch.tensor([position for run in runs for position in run], dtype=torch.int32, device=DEVICE)
        within = torch.cat([torch.arange(len(run), dtype=torch.int32) for run in runs]).to(DEVICE)
        cut = PackedRuns(within, len(runs) + 2) if packed else Runs([len(run) for run in runs], DEVICE)
        return Layout(
            Rows(torch.zeros_like(positions), positions, None, None), cut, None, self.table, memo={}, window=self.window
        )

    def attend(self, layout, queries=None):
        """As two layers would: the second takes over the first one's plan and counters."""
        queries = self.queries[layout.rows.positions.clamp(min=0)] if queries is None else queries
        first, second = (gpu.attend(queries, self.cache, layout, SCALE) for _ in range(2))
        assert torch.equal(first.nan_to_num(), second.nan_to_num())
        return second

    @contextmanager
    def forgetting(self, position):
        """Without what the window has passed at `position`."""
        passed = max(position - self.window + 1, 0) if self.window else 0
        self.store(range(passed), torch.nan)
        yield
        self.store(range(passed), self.entries[:, :passed])

    def exact(self, positions, last_keys=None):
        keys, values = self._keys_and_values(self.entries.double())
        queries = self.queries[positions].double().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("nhgd,khd->hgnk", queries, keys) * SCALE
        places = torch.arange(len(keys), device=DEVICE)
        unseen = places > (positions if last_keys is None else last_keys)[:, None]
        unseen |= places <= positions[:, None] - (self.window or len(keys))
        return torch.einsum("hgnk,khd->nhgd", scores.masked_fill(unseen, -torch.inf).softmax(-1), values).flatten(1)
