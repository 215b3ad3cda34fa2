"""Finds the language model inside a checkpoint of any family."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
import xxhash

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import language_family, naming_of
from draftline.models.families.configs import read_configs, stated_ties
from draftline.models.families.naming import Naming
from draftline.models.files.formats import config_tables
from draftline.models.files.schemes import FP8_AT_LOAD
from draftline.models.files.weight_files import MTP_OR_VISION
from draftline.models.layer import SLIDING
from draftline.models.unread import require_all_read
from draftline.models.weights.stored import StoredModule
from draftline.models.weights.tensors import WeightReader, checked, random_mixture_weight, random_weight

_TABLE = "embed_tokens.weight"


class LanguageCheckpoint:
    """Presents a language model's tensors under Llama's names, wherever its checkpoint keeps them."""

    def __init__(
        self,
        name: str | Checkpoint,
        random_weights: bool = False,
        quantize: str | None = None,
        kv_cache_dtype: str = "auto",
    ) -> None:
        self.checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name)
        self.random_weights = random_weights
        self.whole_config, self.config = read_configs(self.checkpoint)
        self.hidden_size: int = self.config.hidden_size
        self.family = language_family(self.config)
        self.scheme = self.checkpoint.scheme or (FP8_AT_LOAD if quantize else None)
        self.rounding = self.scheme if random_weights or not self.checkpoint.scheme else None
        """How to quantise what is stored plain, or drawn."""
        if quantize and str(self.scheme) != "FP8":
            raise SetupError(f"{self.checkpoint.name} is in {self.scheme} already, so leave --quantize out")
        if quantize and not self.checkpoint.scheme and not self.is_native:
            raise SetupError(f"--quantize needs Draftline's own decoder, which does not run {self.config.model_type!r}")
        self.has_fp8_cache = kv_cache_dtype == "fp8"
        if self.has_fp8_cache and (not self.family or self.family.cache_shape(self.config, torch.float32).latent_size):
            reason = "has latent attention (MLA)" if self.family else "runs through transformers' forward"
            raise SetupError(
                f"{self.checkpoint.name} {reason}, for which an FP8 cache is not built; leave engine.kv_cache_dtype out"
            )

    @classmethod
    def as_target(cls, settings: Settings) -> Self:
        """With all that the settings say of its weights and its cache."""
        return cls(settings.model, settings.engine.random_weights, settings.quantize, settings.engine.kv_cache_dtype)

    @property
    def is_native(self) -> bool:
        """Whether our own decoder runs it."""
        return self.family is not None

    @property
    def span_token(self) -> int | None:
        """Given embeddings in a run of this id see each other."""
        return self.family.span_token(self.whole_config) if self.family else None

    @property
    def head_config(self) -> Any:
        """Of the layer that a head trained for it has."""
        return self.family.plain_config(self.config, SLIDING) if self.family else self.config

    def embedding_scale(self, dtype: torch.dtype) -> float:
        """What a row of `embedding_table` is still to be multiplied by. The published code rounds it."""
        is_due = self.family and self.family.scales_embeddings
        return float(torch.tensor(self.hidden_size**0.5).to(dtype)) if is_due else 1.0

    @cached_property
    def vocab_size(self) -> int:
        """The table's length, which fine-tunes often grow without telling the config."""
        if self.is_native and self.checkpoint.has_tensors and self.prefix is not None:
            return len(self._stored(_TABLE))
        return self.config.vocab_size

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two models whose embeddings mean the same."""
        sample = self.embedding_table()[:: max(1, self.vocab_size // 64)].to(torch.bfloat16)
        return xxhash.xxh3_64_hexdigest(sample.float().numpy().tobytes())

    def embedding_table(self) -> torch.Tensor:
        if self.is_native:
            return self.reader()(_TABLE, (self.vocab_size, self.hidden_size))
        from draftline.models.transformers_backend.model import embedding_table  # Slow to import.

        return embedding_table(self)

    def output_head(self, device: torch.device) -> torch.Tensor | None:
        """None if it is tied to the table."""
        if self._head_is_table:
            return None
        if name := self._head_name():
            return self.checkpoint[name]
        if self.config.tie_word_embeddings:
            return None
        if self.random_weights:
            return random_weight("lm_head.weight", (self.vocab_size, self.hidden_size), device)
        if stated_ties(self.checkpoint):
            raise SetupError(f"{self.checkpoint.name} has no lm_head.weight, and its config does not tie it")
        return None  # transformers 4 left the flag out where it was true.

    def reader(self, device: torch.device | None = None) -> WeightReader:
        """Stored tensors come on the CPU; random ones are drawn on `device`."""
        if self.random_weights:
            draw = random_mixture_weight if getattr(self.config, "num_experts_per_tok", None) else random_weight
            return lambda name, shape: draw(name, shape, device or torch.device("cpu"))
        return lambda name, shape: checked(self._stored(name), shape, f"{name} in {self.checkpoint.name}")

    def has(self, name: str) -> bool:
        if name.endswith(("q_norm.weight", "k_norm.weight")) and self.family and self.family.norms_heads(self.config):
            return True  # With random weights too, since a shape's timing must include them.
        return self._key(name) in self.checkpoint

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        if self.random_weights or not self.has(name):
            return None
        return module.shape if (module := self.quantised(name)) else tuple(self._stored(name).shape)

    def quantised(self, name: str) -> StoredModule | None:
        if self.random_weights or not (module := self.checkpoint.quantised(self._key(name))):
            return None
        every = torch.arange(module.shape[0])
        rows = self.naming.part(name, every, self.config)
        return module if rows is every else replace(module, rows=rows)

    def require_all_read(self, has_unknown_parts: bool) -> None:
        """After our decoder has loaded. Parts that we do not know, such as an audio tower, lie outside its prefix."""
        if self.random_weights:
            return
        unread = self.checkpoint.keys() - self.checkpoint.read_names
        is_ours = re.compile(rf"{re.escape(self.prefix or '')}|.*lm_head\.").match
        self.require_spare(name for name in unread if is_ours(name) or not has_unknown_parts)

    def require_spare(self, unread: Iterable[str]) -> None:
        """Draft modules and vision parts are spare here: they have their own loaders, or are turned off."""
        marks = [name for name in self.checkpoint.keys() if name.endswith(".eh_proj.weight")]  # noqa: SIM118
        mtp_layers = tuple(name.removesuffix("eh_proj.weight") for name in marks)
        own = (name for name in unread if not (MTP_OR_VISION.search(name) or name.startswith(mtp_layers)))
        require_all_read(own, self.checkpoint.name, f"a {self.config.model_type} model")

    @cached_property
    def naming(self) -> Naming:
        return naming_of(str(config_tables(self.checkpoint.config)[-1].get("model_type")), self.checkpoint.keys())

    @cached_property
    def prefix(self) -> str | None:
        prefixes = self._prefixes_of(_TABLE)
        if not prefixes and self.config.tie_word_embeddings and self._head_name():
            # The table may be stored as the head alone.
            last_layer = f"layers.{self.config.num_hidden_layers - 1}.input_layernorm.weight"
            prefixes = [prefix for prefix in self._prefixes_of(last_layer) if "mtp" not in prefix]
        return min(prefixes, key=len, default=None)

    def _prefixes_of(self, name: str) -> list[str]:
        names = self.checkpoint.keys()
        ending, final_norm = map(self.naming.stored_name, (name, "norm.weight"))
        prefixes = [key.removesuffix(ending) for key in names if key.endswith(ending)]
        # Draft modules and vision towers may hold tables of their own, but no final norm beside them.
        return [prefix for prefix in prefixes if prefix + final_norm in names]

    @property
    def _head_is_table(self) -> bool:
        return bool(self._head_name()) and self.prefix is not None and not self.has(_TABLE)

    def _head_name(self) -> str | None:
        if self.random_weights:
            return None
        endings = ("lm_head.weight", "language_model.output.weight")
        names = self.checkpoint.keys()
        found = [name for name in names if name.endswith(endings) or name == "output.weight"]
        return min(found, key=len, default=None)

    def _stored(self, name: str) -> torch.Tensor:
        if self.prefix is None:
            raise SetupError(f"{self.checkpoint.name} holds no language model weights (no embed_tokens)")
        if name == _TABLE and self._head_is_table and (head := self._head_name()):
            return self.checkpoint[head]
        return self.naming.part(name, self.checkpoint[self._key(name)], self.config)

    def _key(self, name: str) -> str:
        return f"{self.prefix}{self.naming.stored_name(name)}"
