"""The head that `--init` starts from."""

from collections.abc import Collection
from functools import cached_property

import torch
import xxhash

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.heads.spec import describe_head, find_bundled_head
from draftline.models.language import LanguageCheckpoint
from draftline.models.weights.tensors import checked
from draftline.training.options import HeadOptions

_BUNDLED = "bundled"


class InitialHead:
    def __init__(self, name: str, language: LanguageCheckpoint) -> None:
        spec = find_bundled_head(language) if name == _BUNDLED else describe_head(Checkpoint(name), language)
        if spec is None and name == _BUNDLED:
            raise SetupError(f"no bundled head fits {language.checkpoint.name}; leave out --init")
        if spec is None or spec.format != "draftline":
            found = f"a head in the {spec.format} format" if spec else "not a head"
            raise SetupError(f"--init takes a head that train-head made, and {name} is {found}")
        self.name, self._checkpoint, self.block = name, spec.checkpoint, spec.block
        has_own_vocab = "token_ids" in spec.checkpoint
        self.token_ids = spec.checkpoint["token_ids"].long() if has_own_vocab else torch.arange(language.vocab_size)
        self.options = HeadOptions(
            len(spec.prefixes),
            spec.config.intermediate_size,
            spec.feature_layers,
            len(self.token_ids),
            *((spec.block.block_size, spec.layers) if spec.block else ()),
        )

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return checked(self._checkpoint[name], shape, f"--init {self.name} does not fit its target: {name}").float()

    def refuse_other_tensors(self, trained: Collection[str]) -> None:
        if other := sorted(set(self._checkpoint.keys()) - {*trained, "token_ids"}):
            raise SetupError(f"--init {self.name} has tensors that train-head would lose: {', '.join(other)}")

    @cached_property
    def digest(self) -> str:
        """Any training changes `fuse`."""
        return xxhash.xxh3_64_hexdigest(self._checkpoint["fuse.weight"].float().numpy().tobytes())
