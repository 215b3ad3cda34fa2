"""Loads a head that drafts token by token, of any format, into one shape."""

import torch

from draftline.kernels import kernels_for
from draftline.kernels.packing import pack
from draftline.kernels.records import Linear
from draftline.models.cache import CacheShape
from draftline.models.files.schemes import Format, Scheme
from draftline.models.heads.fusion import Fusion
from draftline.models.heads.modules import Eagle3Module, EagleModule, Module, MtpModule, MtpNames
from draftline.models.heads.spec import HeadSpec
from draftline.models.heads.stored import StoredHead
from draftline.models.mixers.attention import head_size_of
from draftline.models.rope import Rope
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.rounding import quantise

_MTP_NAMES = {
    "draftline": MtpNames("embedding_norm", "hidden_norm", "projection", "output_norm"),
    "deepseek": MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    "mimo": MtpNames("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm", hidden_first=True),
    "qwen": MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
}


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
        self._spec, self._kernels, eagle = spec, kernels_for(table.device), spec.eagle
        self.windows = eagle.windows if eagle else (None,)
        """For each layer of a module, how many of the latest positions it attends to; None is all."""
        self.embeds_placeholders = bool(eagle and eagle.is_angelslim_vlm)
        """Whether it learnt images from their placeholder's embedding, and not from their rows."""
        stored = StoredHead(spec, table, live_vocab, random_weights, rounding)
        self.modules = [self._module(stored.loader, prefix) for prefix in spec.prefixes]
        self.table, self.token_ids = stored.table(("",) if eagle else spec.prefixes), stored.token_ids
        names = ["lm_head" if eagle else f"{prefix}shared_head.head" for prefix in spec.prefixes]
        self._outputs = self._load_outputs(stored, names, target_output)
        self.fuse = Fusion(spec, stored.loader)
        stored.refuse_unread()

    def cache_shape(self, layers: int) -> CacheShape:
        return self._spec.family.cache_shape(self._spec.config, self.table.dtype).for_head(layers)

    def make_rope(self, positions: int) -> Rope:
        return Rope(self._spec.config, head_size_of(self._spec.config), positions, self.table.device)

    def logits(self, module: int, rows: torch.Tensor) -> torch.Tensor:
        output = self._outputs[module]
        return self._kernels.linear(rows, output, rows.new_empty(len(rows), output.outputs, dtype=torch.float32))

    def _load_outputs(self, stored: StoredHead, names: list[str], target: Linear) -> list[Linear]:
        """One for each module. Those that store none share one."""
        borrowing = [name for name in names if not stored.loader.has(f"{name}.weight")]
        sources = [borrowing[0] if name in borrowing else name for name in names]
        outputs = {name: self._prepared(stored.output(name, target)) for name in dict.fromkeys(sources)}
        return [outputs[name] for name in sources]

    def _prepared(self, output: Linear) -> Linear:
        """A reduced vocabulary's matrix is the head's own, and its largest. In FP8 it only moves near-ties."""
        matrix = output.weight
        if self.token_ids is not None and matrix.is_cuda and matrix.element_size() == 2:
            output = pack(quantise(matrix, Format(8), matrix.device), matrix.dtype, output.bias)
        return self._kernels.prepare(output)

    def _module(self, loader: WeightLoader, prefix: str) -> Module:
        spec = self._spec
        if spec.eagle:
            return (EagleModule if spec.format == "eagle" else Eagle3Module)(loader, prefix, spec.eagle)
        outer = "mtp." if spec.format == "qwen" else prefix
        return MtpModule(loader, outer, prefix, _MTP_NAMES[spec.format], spec.family.load_mtp_layer)
