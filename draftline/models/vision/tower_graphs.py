"""Replays a tower as a CUDA graph for each number of tiles: launching its kernels takes about as long as they run."""

from typing import NamedTuple

import torch

from draftline.models.vision.family import ImageLayout, Tower


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    pixels: torch.Tensor
    features: torch.Tensor


class TowerGraphs:
    """For one thread and one stream, and a tower that neither reads the layout nor waits for the device."""

    def __init__(self, tower: Tower, device: torch.device) -> None:
        self._tower, self._captured = tower, dict[int, _Captured]()
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, pixels: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        if not (captured := self._captured.get(len(pixels))):
            features = self._tower(pixels, layout)  # Also compiles and plans what a capture cannot.
            self._captured[len(pixels)] = self._capture(torch.empty_like(pixels), layout)
            return features
        captured.pixels.copy_(pixels)
        captured.graph.replay()
        return captured.features.clone()

    def _capture(self, pixels: torch.Tensor, layout: ImageLayout) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return _Captured(graph, pixels, self._tower(pixels, layout))
            finally:
                graph.capture_end()
