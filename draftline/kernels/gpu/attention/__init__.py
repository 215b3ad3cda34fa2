"""Paged attention whose sums have one order, whatever the batch.

Keys are cut into segments at fixed positions. Within a segment the softmax runs from scratch, span after span, and
the segments' results are folded from first to last. Keys that a row may not see change no bit of it. So one block
may take all of a row's segments, or many may share them out and the last to finish fold them.

A model's attention always takes the same one of the two kernels, which agree only up to rounding.
"""

import math

import torch

from draftline.kernels.gpu.attention import hopper, portable
from draftline.kernels.records import LayerCache, Layout


def attend(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float) -> torch.Tensor:
    kernel = hopper if hopper.applies(queries, cache, layout) else portable
    out = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
    kernel.launch(queries, cache, layout, scale * cache.key_range.scale * math.log2(math.e), out)
    return out.flatten(1)
