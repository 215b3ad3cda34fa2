"""Loads a head of any format into one shape."""

import torch

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Linear, Norm
from draftline.models.cache import CacheShape
from draftline.models.decoder import padding_mask
from draftline.models.heads.modules import Eagle3Module, EagleModule, Module, MtpModule, MtpNames
from draftline.models.heads.spec import HeadSpec
from draftline.models.mixers.attention import head_size_of
from draftline.models.rope import Rope
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.tensors import checked, random_weight

_MTP_NAMES = {
    "draftline": MtpNames("embedding_norm", "hidden_norm", "projection", "output_norm"),
    "deepseek": MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    "mimo": MtpNames("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm", hidden_first=True),
    "qwen": MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
}


class DraftHead:
    def __init__(
        self, spec: HeadSpec, table: torch.Tensor, target_output: Linear, live_vocab: int, random_weights: bool = False
    ) -> None:
        """`table` and `target_output` are the target's, which a head uses unless it stores its own."""
        self._spec, self._random_weights = spec, random_weights
        config, device = spec.config, table.device
        self._loader = WeightLoader(self._read, spec.checkpoint.__contains__, config, device, table.dtype)
        self._kernels = kernels_for(device)
        self.modules = [self._module(prefix) for prefix in spec.prefixes]
        self.table = self._own_table(table)
        self.token_ids = self._token_ids(live_vocab, len(table))
        """The target's id for each column of the logits; None if they are the same."""
        self._outputs = [self._kernels.prepare(self._output(p, target_output, live_vocab)) for p in spec.prefixes]
        width, features = config.hidden_size, len(spec.feature_layers)
        fuse_name = "fc" if spec.format == "eagle3" else "fuse"
        self._fuse = self._loader.dense(fuse_name, width, features * width) if features > 1 else None
        # Layers differ in scale by orders of magnitude, so our own heads level them before mixing.
        ones = torch.ones(width, device=device)
        self._feature_norm = Norm(ones, config.rms_norm_eps) if spec.format == "draftline" else None

    def cache_shape(self, layers: int) -> CacheShape:
        config = self._spec.config
        return CacheShape(layers, config.num_key_value_heads, head_size_of(config), self.table.dtype)

    def make_rope(self, positions: int) -> Rope:
        return Rope(self._spec.config, head_size_of(self._spec.config), positions, self.table.device)

    def fuse(self, features: torch.Tensor) -> torch.Tensor:
        """One hidden state from the target's features, which stand side by side."""
        if self._fuse is None:
            return features
        levelled = self._kernels.rms_norm(features.view(-1, self.table.shape[1]), self._feature_norm, features.dtype)
        return self._kernels.linear(levelled.view(features.shape), self._fuse)

    def logits(self, module: int, rows: torch.Tensor) -> torch.Tensor:
        output = self._outputs[module]
        return self._kernels.linear(rows, output, rows.new_empty(len(rows), output.outputs, dtype=torch.float32))

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if self._random_weights:
            return random_weight(name, shape, self._loader.device)
        tensor = checked(self._spec.checkpoint[name], shape, f"the head does not fit its target: {name}")
        is_offset_gain = self._spec.format == "qwen" and "norm" in name
        return tensor.float() + 1 if is_offset_gain else tensor

    def _module(self, prefix: str) -> Module:
        match self._spec.format:
            case "eagle":
                return EagleModule(self._loader, prefix)
            case "eagle3":
                return Eagle3Module(self._loader, prefix)
            case name:
                return MtpModule(self._loader, "mtp." if name == "qwen" else prefix, prefix, _MTP_NAMES[name])

    def _own_table(self, table: torch.Tensor) -> torch.Tensor:
        names = {"eagle3": "embed_tokens.weight", "deepseek": f"{self._spec.prefixes[0]}embed_tokens.weight"}
        name = names.get(self._spec.format, "")
        return self._loader.matrix(self._read(name, tuple(table.shape))) if self._loader.has(name) else table

    def _token_ids(self, live_vocab: int, vocab_size: int) -> torch.Tensor | None:
        checkpoint = self._spec.checkpoint
        if "token_ids" in checkpoint:
            ids = checkpoint["token_ids"]
        elif "d2t" in checkpoint:
            ids = checkpoint["d2t"] + torch.arange(len(checkpoint["d2t"]))
        else:
            return None
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise SetupError(f"the head drafts ids up to {int(ids.max())}, but its target has {vocab_size} tokens")
        return ids.clamp(max=live_vocab - 1).to(self._loader.device, torch.int32)

    def _output(self, prefix: str, target: Linear, live_vocab: int) -> Linear:
        vocab_size, width = target.weight.shape
        name = "lm_head" if self._spec.format == "eagle3" else f"{prefix}shared_head.head"
        if not self._loader.has(f"{name}.weight"):
            return target if self.token_ids is None else Linear(target.weight[self.token_ids])
        if self.token_ids is not None:
            return self._loader.dense(name, len(self.token_ids), width)
        weight = self._loader.dense(name, vocab_size, width).weight
        return Linear(weight, padding_mask(vocab_size, live_vocab, weight.device))
