"""What the teacher made of each batch, kept in 8 bits for later epochs as far as memory allows."""

from typing import NamedTuple

import torch

from draftline.training.batch import Batch, lay_out
from draftline.training.corpus import Corpus, Pack
from draftline.training.data.shards import NO_PREFIX
from draftline.training.options import HeadOptions
from draftline.training.teacher import Teacher

_CPU_CACHE_GIB = 2
_GPU_HEADROOM = 0.06, 10 * 2**30
"""A share of the free memory, and bytes, left for activations and image prefixes."""


class Channels(NamedTuple):
    """Each feature's mean and spread, [layers, H]. A few would otherwise drown the rest, in 8 bits and in training."""

    mean: torch.Tensor
    spread: torch.Tensor


class TargetFeatures(NamedTuple):
    batch: Batch
    codes: torch.Tensor
    """int8 [tokens, layers, H]."""
    units: torch.Tensor
    """[tokens, layers, 1]: what a code of 1 stands for."""
    final_sizes: torch.Tensor
    """[anchors, 1]: the root mean square that levelling took from the final hidden state."""
    choices: torch.Tensor
    """[anchors]: the target's greedy tokens."""

    def features(self) -> torch.Tensor:
        """Standardised, side by side."""
        return (self.codes * self.units).flatten(1)

    def final_states(self, channels: Channels) -> torch.Tensor:
        anchors = self.batch.anchors
        standard = self.codes[:, -1][anchors] * self.units[:, -1][anchors].float()
        return torch.addcmul(channels.mean[-1], standard, channels.spread[-1]) * self.final_sizes


class TargetFeatureCache:
    def __init__(
        self, teacher: Teacher, corpus: Corpus, head: HeadOptions, eps: float, cache_gib: float | None
    ) -> None:
        self._teacher, self._corpus, self._head, self._eps = teacher, corpus, head, eps
        self.channels = self._measure_channels()
        self._kept: dict[int, TargetFeatures] = {}
        wanted = sum(pack.num_tokens for pack in corpus.packs)
        kept = min(wanted, int(_room(teacher.device, cache_gib)) // self.channels.mean.numel())
        # One allocation, since thousands made between a step's temporaries would fragment the memory.
        self._free = torch.empty(kept, *self.channels.mean.shape, dtype=torch.int8, device=teacher.device)
        self.cached_share = kept / wanted

    def __getitem__(self, pack: Pack) -> TargetFeatures:
        if target := self._kept.get(id(pack)):
            return target
        batch = self._lay_out(pack)
        levelled, sizes, choices = self._levelled(batch)
        standard = levelled.sub_(self.channels.mean).div_(self.channels.spread)
        peaks = torch.linalg.vector_norm(standard, torch.inf, dim=2, keepdim=True)
        units = (peaks.clamp_(min=1e-6) / 126).to(self._teacher.decoder.table.dtype)
        codes = standard.div_(units).round_()
        fits = len(codes) <= len(self._free)
        stored = self._free[: len(codes)].copy_(codes) if fits else codes.to(torch.int8)
        target = TargetFeatures(batch, stored, units, sizes[:, -1][batch.anchors], choices)
        if fits:
            self._kept[id(pack)], self._free = target, self._free[len(codes) :]
        return target

    def _lay_out(self, pack: Pack) -> Batch:
        answers = self._corpus.read(pack)
        prefixes = {
            answer.prefix: self._teacher.prefix(answer.prefix) for answer in answers if answer.prefix != NO_PREFIX
        }
        return lay_out(answers, prefixes, self._head.modules, self._teacher.device)

    def _levelled(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        features, choices = self._teacher.prefill(batch, self._head.feature_layers)
        sizes = (torch.linalg.vector_norm(features, dim=2, keepdim=True) ** 2 / features.shape[2] + self._eps).sqrt()
        return features.div_(sizes), sizes, choices

    def _measure_channels(self) -> Channels:
        batch = self._lay_out(max(self._corpus.training, key=lambda pack: pack.answer_tokens))
        spread, mean = torch.std_mean(self._levelled(batch)[0][batch.anchors], dim=0)
        # Serving rounds features to 16 bits before the mean comes off, so finer detail than this is noise there.
        return Channels(mean, torch.maximum(spread, mean.abs() / 8).clamp(min=0.01))


def _room(device: torch.device, cache_gib: float | None) -> float:
    if device.type == "cpu":
        return (cache_gib or _CPU_CACHE_GIB) * 2**30
    torch.cuda.empty_cache()
    free = max(torch.cuda.mem_get_info(device)[0] * (1 - _GPU_HEADROOM[0]) - _GPU_HEADROOM[1], 0)
    return min(free, cache_gib * 2**30) if cache_gib else free
