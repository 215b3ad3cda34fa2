"""The head as it is trained: the maths of `MtpModule`, for every anchor of a batch at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from draftline.models.mixers.attention import head_size_of
from draftline.training.attention import attend
from draftline.training.batch import Batch
from draftline.training.initial_head import InitialHead
from draftline.training.options import HeadOptions
from draftline.training.target_features import Channels

_NORMS = ("embedding_norm", "hidden_norm", "input_layernorm", "post_attention_layernorm", "output_norm")
_MERGED = {"keys_values": ("self_attn.k_proj", "self_attn.v_proj"), "gate_up": ("mlp.gate_proj", "mlp.up_proj")}
"""Trained as one matrix, stored as two."""


def ahead(values: torch.Tensor, steps: int) -> list[torch.Tensor]:
    """Entry s holds, for each token, the value s places later; zeros follow the last."""
    padded = torch.cat([values, values.new_zeros(steps, *values.shape[1:])])
    return [padded[step : step + len(values)] for step in range(steps + 1)]


class Student:
    def __init__(self, config: Any, head: HeadOptions, final_gain: torch.Tensor, seed: int) -> None:
        self._config, self._modules = config, head.modules
        width, inner, size = config.hidden_size, head.intermediate_size, head_size_of(config)
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        generator = torch.Generator().manual_seed(seed)

        def matrix(outputs: int, inputs: int, gain: float = 1.0) -> torch.Tensor:
            return torch.randn(outputs, inputs, generator=generator) * gain * inputs**-0.5

        # The final state starts with a straight path in, as each step's output will come back along it.
        weights = {"fuse": matrix(width, len(head.feature_layers) * width, 0.5)}
        weights["fuse"][:, -width:] += 0.5 * torch.eye(width)
        for module in range(head.modules):
            own = {name: torch.ones(width) for name in _NORMS} | {
                "output_norm": final_gain.float().cpu().clone(),
                "projection": matrix(width, 2 * width, 0.7),
                "self_attn.q_proj": matrix(queries, width, 0.7),
                "keys_values": matrix(2 * keys, width, 0.7),
                "self_attn.o_proj": matrix(width, queries, 0.2),
                "gate_up": matrix(2 * inner, width),
                "mlp.down_proj": matrix(width, inner, 0.2),
            }
            weights |= {f"modules.{module}.{name}": weight for name, weight in own.items()}
        self.weights = {name: weight.to(final_gain.device).requires_grad_() for name, weight in weights.items()}

    def unroll(
        self, batch: Batch, features: torch.Tensor, embedded: torch.Tensor, rope_rows: torch.Tensor, steps: int
    ) -> Iterator[torch.Tensor]:
        """Each step's output at every anchor, given that the drafts before it were the answer's tokens."""
        dtype, anchors = features.dtype, batch.anchors
        weights = {name: weight.to(dtype) for name, weight in self.weights.items()}
        cosines, sines = rope_rows.to(dtype).unflatten(1, (-1, 2)).unbind(2)
        turns = torch.cat([cosines, cosines, -sines, sines], dim=1)[:, None]
        fused, following = functional.linear(features, weights["fuse"]), embedded.roll(-1, dims=0)
        later_tokens, later_turns = ahead(following[anchors], steps), ahead(turns[anchors], steps)
        outputs: list[torch.Tensor] = []
        for step in range(steps):
            if step < self._modules:  # A new module has its own cache, of the text and of the drafts so far.
                module = _Module(weights, f"modules.{step}.", self._config)
                stream = module.enter(following, fused)
                context = module.keys_and_values(module.normed(stream), turns)
                if (seen := batch.context_tokens[step]) is not None:
                    context = context[0].index_select(0, seen), context[1].index_select(0, seen)
                spans = batch.spans[step]
                chain: list[tuple[torch.Tensor, torch.Tensor]] = []
            if not step:
                stream = stream.index_select(0, anchors)
                normed = module.normed(stream)
            for link in range(len(chain) + 1, step + 1):
                stream = module.enter(later_tokens[link], outputs[link - 1])
                normed = module.normed(stream)
                chain.append(module.keys_and_values(normed, later_turns[link]))
            attended = attend(module.queries(normed, later_turns[step]), context, chain, spans)
            outputs.append(module.finish(stream, attended))
            yield outputs[-1]

    def tensors(self, channels: Channels) -> dict[str, torch.Tensor]:
        """As a checkpoint has them, with the standardising of the features folded into `fuse`."""
        stored = self._by_stored_name()
        fuse = (stored["fuse.weight"] / channels.spread.flatten()).bfloat16()
        stored |= {"fuse.weight": fuse, "fuse.bias": -fuse.float() @ channels.mean.flatten()}
        return {name: tensor.detach().to("cpu", torch.bfloat16, copy=True) for name, tensor in stored.items()}

    def start_from(self, head: InitialHead, channels: Channels) -> Channels:
        """The inverse of `tensors`. The student has no bias, so the returned means are shifted to stand for it."""
        stored, fuse = self._by_stored_name(), self.weights["fuse"]
        head.refuse_other_tensors([*stored, "fuse.bias"])
        for name, weight in stored.items():
            weight.copy_(head.read(name, tuple(weight.shape)))
        offset = fuse @ channels.mean.flatten()
        if "fuse.bias" in head:
            offset += head.read("fuse.bias", tuple(offset.shape)).to(offset.device)
        wide = fuse.mul_(channels.spread.flatten()).double()
        # The smallest shift that makes up the offset, so that features stay near standard.
        shift = wide.T @ torch.linalg.solve(wide @ wide.T, offset.double())
        return channels._replace(mean=channels.mean - channels.spread * shift.float().view_as(channels.mean))

    def _by_stored_name(self) -> dict[str, torch.Tensor]:
        """Views of the weights."""
        stored: dict[str, torch.Tensor] = {}
        for name, weight in self.weights.items():
            prefix, _, last = name.rpartition(".")
            names = [f"{prefix}.{part}" for part in _MERGED[last]] if last in _MERGED else [name]
            stored |= {f"{each}.weight": part for each, part in zip(names, weight.chunk(len(names)), strict=True)}
        return stored


class _Module:
    def __init__(self, weights: dict[str, torch.Tensor], prefix: str, config: Any) -> None:
        self._weights, self._prefix = weights, prefix
        self._eps, self._head_size = config.rms_norm_eps, head_size_of(config)

    def enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        pair = [self._norm("embedding_norm", embedded), self._norm("hidden_norm", hidden)]
        return self._linear("projection", torch.cat(pair, dim=1))

    def normed(self, stream: torch.Tensor) -> torch.Tensor:
        return self._norm("input_layernorm", stream)

    def queries(self, normed: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        return self._turn(self._linear("self_attn.q_proj", normed).unflatten(1, (-1, self._head_size)), turns)

    def keys_and_values(self, normed: torch.Tensor, turns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._linear("keys_values", normed).unflatten(1, (2, -1, self._head_size)).unbind(1)
        return self._turn(keys, turns), values.contiguous()

    def finish(self, stream: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        stream = stream + self._linear("self_attn.o_proj", attended.flatten(1))
        normed = self._norm("post_attention_layernorm", stream)
        # Two products, since elementwise kernels are much slower on the strided halves of one.
        gate, up = (functional.linear(normed, half) for half in self._weights[f"{self._prefix}gate_up"].chunk(2))
        return self._norm("output_norm", stream + self._linear("mlp.down_proj", functional.silu(gate) * up))

    def _turn(self, heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        cosines, signed_sines = turns.chunk(2, dim=2)
        return torch.addcmul(heads * cosines, heads.roll(self._head_size // 2, dims=2), signed_sines)

    def _norm(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(rows, rows.shape[1:], self._weights[self._prefix + name], self._eps)

    def _linear(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return functional.linear(rows, self._weights[self._prefix + name])
