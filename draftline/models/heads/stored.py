"""Reads a head's tensors, and keeps count: without one of them it would still run, and only be accepted less."""

import torch

from draftline.errors import SetupError
from draftline.kernels.records import Linear
from draftline.models.decoder import padding_mask
from draftline.models.files.schemes import Scheme
from draftline.models.heads.spec import HeadSpec
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.stored import StoredModule
from draftline.models.weights.tensors import checked, random_weight

_FOR_TRAINING = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight"}
"""The inverse of `d2t`, and speculators' copies of the target's last tensors."""
_SHOWN_NAMES = 5


class StoredHead:
    def __init__(
        self, spec: HeadSpec, table: torch.Tensor, live_vocab: int, random_weights: bool, rounding: Scheme | None = None
    ) -> None:
        """`table` is the target's."""
        self._spec, self._table, self._live_vocab, self._random_weights = spec, table, live_vocab, random_weights
        self._unread = {name for name in spec.checkpoint.keys() if name.startswith(spec.own_prefixes)} - _FOR_TRAINING  # noqa: SIM118
        self.loader = WeightLoader(
            self._read,
            spec.checkpoint.__contains__,
            spec.config,
            table.device,
            table.dtype,
            gain_offset=spec.format == "qwen",
            quantised=self._quantised,
            rounding=rounding,
        )
        self.token_ids = self._token_ids()
        """The target's id for each column of the logits; None if they are the same."""

    def table(self, prefixes: tuple[str, ...] = ("",)) -> torch.Tensor:
        """The target's, unless the head stores another."""
        names = [name for prefix in prefixes if self.loader.has(name := f"{prefix}embed_tokens.weight")]
        if not names:
            return self._table
        own = self._read(names[0], tuple(self._table.shape))
        # Each MTP module may store a copy.
        self._unread -= {name for name in names[1:] if torch.equal(self._spec.checkpoint[name], own.cpu())}
        own = self.loader.matrix(own)
        return self._table if torch.equal(own, self._table) else own

    def output(self, name: str, target: Linear) -> Linear:
        """Likewise."""
        vocab_size, width = target.weight.shape
        if not self.loader.has(f"{name}.weight"):
            return target if self.token_ids is None else Linear(target.weight[self.token_ids])
        if self.token_ids is not None:
            return self.loader.dense(name, len(self.token_ids), width)
        weight = self.loader.dense(name, vocab_size, width).weight
        if torch.equal(weight, target.weight):
            return target
        return Linear(weight, padding_mask(vocab_size, self._live_vocab, weight.device))

    def refuse_unread(self) -> None:
        if self._unread and not self._random_weights:
            names, more = sorted(self._unread)[:_SHOWN_NAMES], len(self._unread) - _SHOWN_NAMES
            raise SetupError(
                f"head {self._spec.checkpoint.name} has tensors that its format ({self._spec.format}) and config do "
                f"not use: {', '.join(names)}{f' and {more} more' if more > 0 else ''}; choose another with --draft"
            )

    def _stored(self, name: str) -> torch.Tensor:
        self._unread.discard(name)
        return self._spec.checkpoint[name]

    def _quantised(self, name: str) -> StoredModule | None:
        self._unread.discard(name)
        return None if self._random_weights else self._spec.checkpoint.quantised(name)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if self._random_weights:
            return random_weight(name, shape, self._table.device)
        return checked(self._stored(name), shape, f"the head does not fit its target: {name}")

    def _token_ids(self) -> torch.Tensor | None:
        if self.loader.has("token_ids"):
            ids = self._stored("token_ids")
        elif self.loader.has("d2t"):
            offsets = self._stored("d2t")
            ids = offsets + torch.arange(len(offsets))
        else:
            return None
        vocab_size = len(self._table)
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise SetupError(f"the head drafts ids up to {int(ids.max())}, but its target has {vocab_size} tokens")
        return ids.clamp(max=self._live_vocab - 1).to(self._table.device, torch.int32)
