"""Makes one hidden state of the target's features, which stand side by side."""

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import Norm
from draftline.models.heads.spec import HeadSpec
from draftline.models.weights.loader import WeightLoader


class Fusion:
    def __init__(self, spec: HeadSpec, loader: WeightLoader) -> None:
        self._kernels, self._width = kernels_for(loader.device), spec.config.hidden_size
        width, taps, eagle = self._width, len(spec.feature_layers), spec.eagle
        self._is_vast = spec.has_vast_features
        name = "fc" if spec.format in ("eagle3", "block") else "fuse"
        self._projection = loader.dense(name, width, taps * width) if taps > 1 or loader.has(f"{name}.weight") else None
        self._joint_norm = loader.norm("input_norm", taps * width) if eagle and eagle.norm_before_fc else None
        # Layers differ in scale by orders of magnitude, so some heads level each before mixing.
        levels = spec.format == "draftline" or (eagle and eagle.fc_norm)
        self._tap_norm = Norm(torch.ones(width, device=loader.device), spec.config.rms_norm_eps) if levels else None
        if self._projection and eagle and eagle.fc_norm:
            # With their gains in the projection, one kernel norms all taps.
            gains = torch.cat([loader.norm(f"fc_norm.{tap}").gain for tap in range(taps)])
            self._projection = self._projection._replace(weight=loader.matrix(self._projection.weight * gains))

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        if self._projection is None:
            return features
        features = self._kernels.rms_norm(features, self._joint_norm, features.dtype, self._is_vast)
        levelled = self._kernels.rms_norm(features.view(-1, self._width), self._tap_norm, features.dtype, self._is_vast)
        return self._kernels.linear(levelled.view(features.shape), self._projection)
