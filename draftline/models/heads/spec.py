"""What kind of head a checkpoint holds, and whether it fits a target. Reads no weights."""

import copy
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import LLAMA, LanguageFamily, language_family
from draftline.models.heads.blocks.config import BlockConfig, is_block_config, read_block_config
from draftline.models.heads.eagle_config import EagleConfig, read_eagle_config
from draftline.models.heads.unbuilt import refuse_unbuilt_design
from draftline.models.language import LanguageCheckpoint

log = logging.getLogger(__name__)

HEAD_FORMAT = "draftline-head"
BUNDLED_HEADS = Path(__file__).parents[2] / "bundled_heads"

HeadFormat = Literal["draftline", "deepseek", "mimo", "qwen", "eagle", "eagle3", "block"]
# Each MTP format by a tensor that only it has; the group is a module's prefix.
_MTP_MARKS: dict[HeadFormat, str] = {
    "deepseek": r"(.*layers\.\d+\.)eh_proj\.weight",
    "mimo": r"(.*mtp_layers\.\d+\.)input_proj\.weight",
    "qwen": r"(mtp\.layers\.\d+\.)input_layernorm\.weight",
}


class HeadTarget(BaseModel):
    name: str
    fingerprint: str
    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt

    @classmethod
    def of(cls, language: LanguageCheckpoint) -> "HeadTarget":
        return cls(
            name=language.checkpoint.name,
            fingerprint=language.fingerprint,
            hidden_size=language.hidden_size,
            vocab_size=language.vocab_size,
            num_hidden_layers=language.config.num_hidden_layers,
        )


class HeadConfig(BaseModel):
    """The `config.json` of a head in our own format, which drafts token by token."""

    format: str = HEAD_FORMAT
    version: int = 1
    target: HeadTarget
    num_modules: PositiveInt
    intermediate_size: PositiveInt
    feature_layers: list[int]
    """The residual stream entering these layers; the layer count itself means the final hidden state."""


class BlockHeadConfig(BaseModel):
    """The same, of a block drafter."""

    format: str = HEAD_FORMAT
    version: int = 2
    target: HeadTarget
    block: dict[str, Any]
    """The fields of `BlockConfig`."""


@dataclass(frozen=True)
class HeadSpec:
    checkpoint: Checkpoint
    format: HeadFormat
    prefixes: tuple[str, ...]
    """One per stored module."""
    config: Any
    """Of the head's decoder layer."""
    feature_layers: tuple[int, ...]
    eagle: EagleConfig | None = None
    own_prefixes: tuple[str, ...] = ("",)
    """The tensors under these are the head's. Any others are the target's, whose checkpoint it shares."""
    has_vast_features: bool = False
    block: BlockConfig | None = None

    @property
    def layers(self) -> int:
        """Of each module."""
        return own.num_hidden_layers if (own := self.eagle or self.block) else 1

    @property
    def family(self) -> LanguageFamily:
        """Whose layer it has. Published MTP modules have their target's."""
        return (self.format in _MTP_MARKS and language_family(self.config)) or LLAMA


def find_head(language: LanguageCheckpoint) -> HeadSpec | None:
    """The head in the target's own checkpoint, else a bundled one of its sizes."""
    if not language.is_native:
        return None
    return _mtp_spec(language.checkpoint, language) or find_bundled_head(language)


def find_bundled_head(language: LanguageCheckpoint) -> HeadSpec | None:
    for config_file in sorted(BUNDLED_HEADS.glob("*/config.json")):
        checkpoint = Checkpoint(str(config_file.parent))
        if not _mismatch(_own_config(checkpoint).target, language):
            return describe_head(checkpoint, language)
    return None


def describe_head(checkpoint: Checkpoint, language: LanguageCheckpoint) -> HeadSpec | None:
    """None if the checkpoint is a whole model rather than a head."""
    refuse_unbuilt_design(checkpoint)
    if checkpoint.config.get("format") == HEAD_FORMAT:
        spec: HeadSpec | None = _own_spec(checkpoint, language)
    elif is_block_config(checkpoint.config) or ("fc.weight" in checkpoint and "hidden_norm.weight" in checkpoint):
        spec = _block_spec(checkpoint, language)  # An EAGLE-3 head has its `hidden_norm` inside a layer.
    elif "fc.weight" in checkpoint or "midlayer.hidden_norm.weight" in checkpoint:
        spec = _eagle_spec(checkpoint, language)
    elif any(name.endswith("layers.0.mlp.down_proj.weight") and "mtp" not in name for name in checkpoint.keys()):  # noqa: SIM118
        return None
    else:
        spec = _mtp_spec(checkpoint, language)
    if spec is None:
        return None
    if language.family is None:
        raise SetupError(f"draft heads need a target on Draftline's own decoder, not {language.config.model_type!r}")
    return replace(spec, has_vast_features=language.family.is_vast)


def _own_config(checkpoint: Checkpoint) -> HeadConfig | BlockHeadConfig:
    if (version := checkpoint.config.get("version")) not in (1, 2):
        raise SetupError(f"head {checkpoint.name} has format version {version}; this Draftline reads 1 and 2")
    try:
        return (HeadConfig if version == 1 else BlockHeadConfig).model_validate(checkpoint.config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"head {checkpoint.name}: config.json: {problem['loc']}: {problem['msg']}") from error


def _mismatch(trained_for: HeadTarget, language: LanguageCheckpoint) -> str | None:
    sizes = {
        "hidden_size": language.hidden_size,
        "vocab_size": language.vocab_size,
        "num_hidden_layers": language.config.num_hidden_layers,
    }
    for name, size in sizes.items():
        if getattr(trained_for, name) != size:
            return f"{name} is {size}, not {getattr(trained_for, name)}"
    return None


def _own_spec(checkpoint: Checkpoint, language: LanguageCheckpoint) -> HeadSpec:
    head = _own_config(checkpoint)
    if mismatch := _mismatch(head.target, language):
        raise SetupError(
            f"head {checkpoint.name} was trained for {head.target.name}, but this target's {mismatch}; "
            "train one with `draftline train-head`"
        )
    # Random weights only time a shape, so nobody expects good drafts of them.
    if not language.random_weights and head.target.fingerprint != language.fingerprint:
        log.warning(
            "head %s was trained for %s, and %s has its sizes but another embedding table. Using it: it cannot "
            "change an answer, though one from `draftline train-head` may draft better",
            checkpoint.name,
            head.target.name,
            language.checkpoint.name,
        )
    if isinstance(head, BlockHeadConfig):
        return _fitted_block_spec(checkpoint, "draftline", BlockConfig.read(checkpoint.name, head.block), language)
    config = copy.copy(language.head_config)
    config.intermediate_size = head.intermediate_size
    prefixes = tuple(f"modules.{index}." for index in range(head.num_modules))
    return HeadSpec(checkpoint, "draftline", prefixes, config, tuple(head.feature_layers))


def _mtp_spec(checkpoint: Checkpoint, language: LanguageCheckpoint) -> HeadSpec | None:
    for head_format, mark in _MTP_MARKS.items():
        prefixes = [match[1] for name in checkpoint.keys() if (match := re.fullmatch(mark, name))]  # noqa: SIM118
        if prefixes:
            prefixes.sort(key=lambda prefix: int(prefix.split(".")[-2]))
            final = (language.config.num_hidden_layers,)
            spec = HeadSpec(checkpoint, head_format, tuple(prefixes), language.head_config, final)
            if checkpoint is not language.checkpoint:
                return spec
            return replace(spec, own_prefixes=("mtp.",) if head_format == "qwen" else spec.prefixes)
    return None


def _eagle_spec(checkpoint: Checkpoint, language: LanguageCheckpoint) -> HeadSpec:
    eagle = read_eagle_config(checkpoint.name, checkpoint.config)
    require_hidden_size(checkpoint, eagle.hidden_size, language)
    prefix = "layers.0."
    if "midlayer.hidden_norm.weight" in checkpoint:  # One layer, whatever the config copied from the target's.
        prefix, eagle = "midlayer.", eagle.model_copy(update={"num_hidden_layers": 1})
    layers = language.config.num_hidden_layers
    if f"{prefix}hidden_norm.weight" not in checkpoint:
        return HeadSpec(checkpoint, "eagle", (prefix,), eagle.layer_config(), (layers,), eagle)
    features = eagle.feature_layers or (2, layers // 2, layers - 3)
    if not all(0 <= layer < layers for layer in features):
        raise SetupError(f"head {checkpoint.name} reads layers {list(features)}, but the target has {layers}")
    return HeadSpec(checkpoint, "eagle3", (prefix,), eagle.layer_config(), features, eagle)


def _block_spec(checkpoint: Checkpoint, language: LanguageCheckpoint) -> HeadSpec:
    block = read_block_config(checkpoint.name, checkpoint.config, language.config.num_hidden_layers)
    return _fitted_block_spec(checkpoint, "block", block, language)


def _fitted_block_spec(
    checkpoint: Checkpoint, head_format: HeadFormat, block: BlockConfig, language: LanguageCheckpoint
) -> HeadSpec:
    require_hidden_size(checkpoint, block.hidden_size, language)
    name, layers, features = checkpoint.name, language.config.num_hidden_layers, block.feature_layers
    if block.num_target_layers not in (None, layers):
        raise SetupError(f"head {name} has num_target_layers {block.num_target_layers}, but the target has {layers}")
    if not all(0 <= layer <= layers for layer in features):
        raise SetupError(f"head {name} reads layers {list(features)}, but the target has {layers}")
    for key, index in (("mask_token_id", block.mask_token_id or 0), ("selector_top_k", block.selector_top_k - 1)):
        if index >= language.vocab_size:
            raise SetupError(
                f"head {name} has {key} {getattr(block, key)}, but the target has {language.vocab_size} tokens"
            )
    return HeadSpec(checkpoint, head_format, ("",), block.layer_config(), features, block=block)


def require_hidden_size(checkpoint: Checkpoint, size: int, language: LanguageCheckpoint) -> None:
    if size != language.hidden_size:
        raise SetupError(f"head {checkpoint.name} has hidden_size {size}, but the target's is {language.hidden_size}")
