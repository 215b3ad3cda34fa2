"""Loads a head of any format into one shape."""

import torch

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Linear
from draftline.models.cache import CacheShape
from draftline.models.decoder import padding_mask
from draftline.models.heads.fusion import Fusion
from draftline.models.heads.modules import Eagle3Module, EagleModule, Module, MtpModule, MtpNames
from draftline.models.heads.spec import HeadSpec
from draftline.models.mixers.attention import head_size_of
from draftline.models.rope import Rope
from draftline.models.schemes import Scheme
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.stored import StoredModule
from draftline.models.weights.tensors import checked, random_weight

_MTP_NAMES = {
    "draftline": MtpNames("embedding_norm", "hidden_norm", "projection", "output_norm"),
    "deepseek": MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    "mimo": MtpNames("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm", hidden_first=True),
    "qwen": MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
}
_SHOWN_NAMES = 5


class DraftHead:
    def __init__(
        self,
        spec: HeadSpec,
        table: torch.Tensor,
        target_output: Linear,
        live_vocab: int,
        random_weights: bool = False,
        rounding: Scheme | None = None,
    ) -> None:
        """`table` and `target_output` are the target's, which a head uses unless it stores its own."""
        self._spec, self._random_weights = spec, random_weights
        config, eagle, device = spec.config, spec.eagle, table.device
        self.windows = eagle.windows if eagle else (None,)
        """For each layer of a module, how many of the latest positions it attends to; None is all."""
        self.embeds_placeholders = bool(eagle and eagle.is_angelslim_vlm)
        """Whether it learnt images from their placeholder's embedding, and not from their rows."""
        # t2d is the inverse of d2t, and serves training alone.
        self._unread = {name for name in spec.checkpoint.keys() if name.startswith(spec.own_prefixes)} - {"t2d"}  # noqa: SIM118
        self._loader = WeightLoader(
            self._read,
            spec.checkpoint.__contains__,
            config,
            device,
            table.dtype,
            gain_offset=spec.format == "qwen",
            quantised=self._quantised,
            rounding=rounding,
        )
        self._kernels = kernels_for(device)
        self.modules = [self._module(prefix) for prefix in spec.prefixes]
        self.table = self._own_table(table)
        self.token_ids = self._token_ids(live_vocab, len(table))
        """The target's id for each column of the logits; None if they are the same."""
        self._outputs = [self._kernels.prepare(self._output(p, target_output, live_vocab)) for p in spec.prefixes]
        self.fuse = Fusion(spec, self._loader)
        self._refuse_unread()

    def cache_shape(self, layers: int) -> CacheShape:
        return self._spec.family.cache_shape(self._spec.config, self.table.dtype).for_head(layers)

    def make_rope(self, positions: int) -> Rope:
        return Rope(self._spec.config, head_size_of(self._spec.config), positions, self.table.device)

    def logits(self, module: int, rows: torch.Tensor) -> torch.Tensor:
        output = self._outputs[module]
        return self._kernels.linear(rows, output, rows.new_empty(len(rows), output.outputs, dtype=torch.float32))

    def _stored(self, name: str) -> torch.Tensor:
        self._unread.discard(name)
        return self._spec.checkpoint[name]

    def _quantised(self, name: str) -> StoredModule | None:
        self._unread.discard(name)
        return None if self._random_weights else self._spec.checkpoint.quantised(name)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if self._random_weights:
            return random_weight(name, shape, self._loader.device)
        return checked(self._stored(name), shape, f"the head does not fit its target: {name}")

    def _refuse_unread(self) -> None:
        """Without a part of it a head would still run, and only be accepted less."""
        if self._unread and not self._random_weights:
            names, more = sorted(self._unread)[:_SHOWN_NAMES], len(self._unread) - _SHOWN_NAMES
            raise SetupError(
                f"head {self._spec.checkpoint.name} has tensors that its format ({self._spec.format}) and config do "
                f"not use: {', '.join(names)}{f' and {more} more' if more > 0 else ''}; choose another with --draft"
            )

    def _module(self, prefix: str) -> Module:
        spec = self._spec
        if spec.eagle:
            return (EagleModule if spec.format == "eagle" else Eagle3Module)(self._loader, prefix, spec.eagle)
        outer = "mtp." if spec.format == "qwen" else prefix
        return MtpModule(self._loader, outer, prefix, _MTP_NAMES[spec.format], spec.family.load_mtp_layer)

    def _own_table(self, table: torch.Tensor) -> torch.Tensor:
        prefixes = ("",) if self._spec.eagle else self._spec.prefixes
        names = [name for prefix in prefixes if self._loader.has(name := f"{prefix}embed_tokens.weight")]
        if not names:
            return table
        own = self._read(names[0], tuple(table.shape))
        # Each MTP module may store a copy.
        self._unread -= {name for name in names[1:] if torch.equal(self._spec.checkpoint[name], own.cpu())}
        own = self._loader.matrix(own)
        return table if torch.equal(own, table) else own

    def _token_ids(self, live_vocab: int, vocab_size: int) -> torch.Tensor | None:
        if self._loader.has("token_ids"):
            ids = self._stored("token_ids")
        elif self._loader.has("d2t"):
            offsets = self._stored("d2t")
            ids = offsets + torch.arange(len(offsets))
        else:
            return None
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise SetupError(f"the head drafts ids up to {int(ids.max())}, but its target has {vocab_size} tokens")
        return ids.clamp(max=live_vocab - 1).to(self._loader.device, torch.int32)

    def _output(self, prefix: str, target: Linear, live_vocab: int) -> Linear:
        vocab_size, width = target.weight.shape
        name = "lm_head" if self._spec.eagle else f"{prefix}shared_head.head"
        if not self._loader.has(f"{name}.weight"):
            return target if self.token_ids is None else Linear(target.weight[self.token_ids])
        if self.token_ids is not None:
            return self._loader.dense(name, len(self.token_ids), width)
        weight = self._loader.dense(name, vocab_size, width).weight
        return Linear(weight, padding_mask(vocab_size, live_vocab, weight.device))
