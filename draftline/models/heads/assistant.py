"""Gemma 4's assistant: a few layers with queries alone, which read the target's own cache."""

from dataclasses import dataclass
from typing import Any

import torch

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import LayerCache, Layout, Linear
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import make_rope, padding_mask
from draftline.models.families import gemma3, gemma4
from draftline.models.heads.unbuilt import refuse_unbuilt_design
from draftline.models.language import LanguageCheckpoint
from draftline.models.rope import Rope
from draftline.models.unread import require_all_read
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.tensors import checked, random_weight


@dataclass(frozen=True)
class AssistantSpec:
    checkpoint: Checkpoint
    config: Any
    whole_config: Any
    target: LanguageCheckpoint

    @property
    def borrowed_layers(self) -> list[int]:
        """For each of its layers, the target's last of the same kind."""
        last = {kind: number for number, kind in enumerate(self.target.config.layer_types)}
        return [last[kind] for kind in self.config.layer_types]


def describe_assistant(checkpoint: Checkpoint, target: LanguageCheckpoint) -> AssistantSpec | None:
    """None if the checkpoint is something else."""
    if checkpoint.config.get("model_type") != "gemma4_assistant":
        return None
    refuse_unbuilt_design(checkpoint)
    if not gemma4.covers(target.config):
        raise SetupError(
            f"{checkpoint.name} drafts for Gemma 4 31B or 26B-A4B, and {target.checkpoint.name} is neither"
        )
    own = LanguageCheckpoint(checkpoint)
    if not gemma3.has_built_layers(own.config) or not set(own.config.layer_types) <= set(target.config.layer_types):
        raise SetupError(f"assistant {checkpoint.name} has kinds of layer, RoPE or activation that its target lacks")
    sizes = {
        "backbone_hidden_size": (own.whole_config.backbone_hidden_size, target.hidden_size),
        "vocab_size": (own.config.vocab_size, target.vocab_size),
        "sliding_window": (own.config.sliding_window, target.config.sliding_window),
    }
    for kind in own.config.layer_types:
        ours, theirs = (gemma3.plain_config(config, kind) for config in (own.config, target.config))
        for name in ("num_key_value_heads", "head_dim"):
            sizes[f"{name} of {kind} layers"] = getattr(ours, name), getattr(theirs, name)
    for name, (ours, theirs) in sizes.items():
        if ours != theirs:
            raise SetupError(f"assistant {checkpoint.name} does not fit its target: {name} is {ours}, not {theirs}")
    return AssistantSpec(checkpoint, own.config, own.whole_config, target)


class Assistant:
    def __init__(self, spec: AssistantSpec, live_vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        self._spec, self._kernels, checkpoint = spec, kernels_for(device), spec.checkpoint
        vocab_size, width, target_width = spec.config.vocab_size, spec.config.hidden_size, spec.target.hidden_size
        outer = WeightLoader(self._read, checkpoint.__contains__, spec.config, device, dtype)
        inner = WeightLoader(
            lambda name, shape: self._read(f"model.{name}", shape),
            lambda name: f"model.{name}" in checkpoint,
            *(spec.config, device, dtype),
        )
        self._device = device
        self._stack = gemma3.stack_of(inner, gemma4.load_assistant_layer)
        self._entry = outer.dense("pre_projection", width, 2 * target_width)
        self._exit = outer.dense("post_projection", target_width, width)
        head = "model.embed_tokens" if spec.whole_config.tie_word_embeddings else "lm_head"
        weight = outer.dense(head, vocab_size, width).weight
        self._output = self._kernels.prepare(Linear(weight, padding_mask(vocab_size, live_vocab, device)))
        if not spec.target.random_weights:
            unread = checkpoint.keys() - checkpoint.read_names - {"model.embed_tokens.weight"}
            require_all_read(unread, checkpoint.name, "a Gemma 4 assistant")

    def make_rope(self, positions: int) -> Rope:
        assert self._spec.target.family
        return make_rope(self._spec.target.family, self._spec.config, positions, self._device)

    def forward(
        self, embedded: torch.Tensor, hidden: torch.Tensor, layout: Layout, caches: list[LayerCache]
    ) -> torch.Tensor:
        """Takes the target's embeddings and final hidden states, and gives its own."""
        stack = self._stack
        stream = self._kernels.project_pair(embedded, hidden, None, self._entry, stack.input_norms[0])
        for layer, cache, next_norm in zip(
            stack.layers, caches, [*stack.input_norms[1:], stack.final_norm], strict=True
        ):
            stream = layer.forward(stream, layout, cache, next_norm)
        return stream.values

    def logits(self, output: torch.Tensor) -> torch.Tensor:
        out = output.new_empty(len(output), self._output.outputs, dtype=torch.float32)
        return self._kernels.linear(output, self._output, out)

    def as_targets(self, output: torch.Tensor) -> torch.Tensor:
        """The hidden states for the next step."""
        return self._kernels.linear(output, self._exit)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if self._spec.target.random_weights:
            return random_weight(name, shape, self._device)
        return checked(self._spec.checkpoint[name], shape, f"{name} in {self._spec.checkpoint.name}")
