"""What serving a model would come to, told from its configs. Downloads no weights, and loads none."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from transformers import AutoModel

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.devices import cache_dtype_name, dtype_name, dtype_on, target_device
from draftline.drafters.choice import DrafterChoice, choose_drafter
from draftline.engine.adapter_store import check_adapter_settings
from draftline.engine.kv_cache.sizing import batch_config
from draftline.errors import SetupError
from draftline.kernels.records import PAGE
from draftline.models.cache import CacheShape
from draftline.models.checkpoint import Checkpoint, Outline, locate_adapter
from draftline.models.decoder import context_bound, make_rope
from draftline.models.families import LLAMA, LanguageFamily, language_family, recurrent_shape
from draftline.models.files.formats import config_tables
from draftline.models.files.schemes import Scheme
from draftline.models.heads.assistant import AssistantSpec
from draftline.models.heads.blocks.config import is_block_config
from draftline.models.heads.eagle_config import read_eagle_config
from draftline.models.heads.spec import find_head, require_hidden_size
from draftline.models.heads.unbuilt import refuse_unbuilt_design
from draftline.models.language import LanguageCheckpoint
from draftline.models.transformers_backend.model import skeleton
from draftline.models.transformers_backend.survey import survey
from draftline.models.vision.families import family_of
from draftline.models.vision.families.composed import Composed
from draftline.models.vision.family import Family
from draftline.models.weights.footprint import weight_bytes
from draftline.prompts.text.tokenizer_files import tokenizer_file

_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class Report:
    """A size that the configs do not give is None, as is all that follows `reason` for a model that is refused."""

    model: str
    supported: bool
    exact: bool
    """Whether it takes our own decoder, which on a GPU is bit-exact."""
    reason: str
    path: Literal["native", "transformers"] | None = None
    model_type: str | None = None
    images: bool | None = None
    max_context: int | None = None
    longer_context_needs: str | None = None
    """What is not built, if that ends the context before the model's own end."""
    dtype: str | None = None
    weight_bytes: int | None = None
    vision_weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    sliding_window: int | None = None
    sliding_kv_bytes_per_token: int | None = None
    """Of the sliding layers, for each token within the window. `kv_bytes_per_token` leaves them out."""
    state_bytes_per_sequence: int | None = None
    """Of a hybrid's recurrent layers, for each place in the batch."""
    drafter: Literal["none", "ngram", "head", "model"] | None = None
    draft_source: str | None = None
    draft_weight_bytes: int | None = None
    draft_kv_bytes_per_token: int | None = None
    quantisation: str | None = None
    """Of the model's layers: `FP8`, `INT4`, or both."""
    stays_packed: bool | None = None
    """Whether they stay so in memory. A CPU and transformers' forward expand them to `dtype`."""
    kv_cache_dtype: str | None = None
    """`fp8`, or the same as `dtype`."""


class _Drafter(NamedTuple):
    kind: Literal["none", "ngram", "head", "model"]
    source: str | None = None
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None


def inspect_model(settings: Settings) -> Report:
    try:
        return require_supported(settings)
    except SetupError as error:
        return Report(settings.model, supported=False, exact=False, reason=str(error))


def require_supported(settings: Settings) -> Report:
    """Raises what a start would, as far as the configs show it."""
    # A named GPU need not be in this machine.
    device = target_device(settings) if settings.target_device == "auto" else torch.device(settings.target_device)
    dtype = dtype_on(device, settings)
    settings = settings.model_copy(update={"target_device": "cpu", "draft_device": "auto"})
    outline = Outline(settings.model)
    is_drawn = settings.engine.random_weights or not outline.has_tensors
    target = LanguageCheckpoint(outline, is_drawn, settings.quantize, settings.engine.kv_cache_dtype)
    model_bytes, shape = _memory(target, dtype, device)
    check_adapter_settings(settings, target, locate_adapter(settings.model, with_weights=False))
    family = family_of(settings, outline)
    if outline.has_tensors or not _is_folder(outline):  # A folder may hold a config alone, to be inspected.
        tokenizer_file(outline.folder, outline.name)
    drafter = _drafter(settings, target, dtype, device)
    runs_on = (
        "Draftline's own decoder: on a GPU with CUDA graphs, and bit-exact"
        if target.is_native
        else "transformers' forward: slower, without heads or CUDA graphs, and not bit-exact"
    )
    max_context = batch_config(settings, target, DrafterChoice("none")).max_context
    (limit, unbuilt), states = context_bound(target.config), recurrent_shape(target.config)
    return Report(
        settings.model,
        supported=True,
        exact=target.is_native,
        reason=f"it runs on {runs_on}",
        path="native" if target.is_native else "transformers",
        model_type=outline.config.get("model_type"),
        images=family is not None,
        max_context=max_context,
        longer_context_needs=unbuilt if max_context == limit else None,
        dtype=dtype_name(dtype),
        quantisation=str(target.scheme) if target.scheme else None,
        stays_packed=bool(_packed_as(target, device)) if target.scheme else None,
        weight_bytes=model_bytes,
        vision_weight_bytes=_vision_bytes(family, target, dtype),
        kv_cache_dtype=cache_dtype_name(device, settings),
        kv_bytes_per_token=shape.block_bytes // PAGE,
        sliding_window=shape.sliding.window if shape.sliding else None,
        sliding_kv_bytes_per_token=shape.of_sliding.block_bytes // PAGE,
        state_bytes_per_sequence=states.nbytes(1, 0, settings.speculation.max_draft_tokens, dtype) if states else 0,
        drafter=drafter.kind,
        draft_source=drafter.source,
        draft_weight_bytes=drafter.weight_bytes,
        draft_kv_bytes_per_token=drafter.kv_bytes_per_token,
    )


def _memory(language: LanguageCheckpoint, dtype: torch.dtype, device: torch.device) -> tuple[int, CacheShape]:
    """Bytes for the weights, and the KV cache's shape."""
    config = language.config
    if not (family := language_family(config)):
        shape = survey(language, dtype)
        return skeleton(language).num_parameters() * dtype.itemsize, shape
    make_rope(family, config, 1, torch.device("cpu"))
    head = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    shapes = ((name, parameter.shape) for name, parameter in _headless(config).named_parameters())
    shape = family.cache_shape(config, dtype)._replace(is_fp8=language.has_fp8_cache)
    return weight_bytes(shapes, _packed_as(language, device), dtype) + head * dtype.itemsize, shape


def _packed_as(language: LanguageCheckpoint, device: torch.device) -> Scheme | None:
    return language.scheme if language.is_native and device.type != "cpu" else None


def _token_bytes(config: Any, layers: int, dtype: torch.dtype, family: LanguageFamily | None = None) -> int:
    return (family or LLAMA).cache_shape(config, dtype).for_head(layers).block_bytes // PAGE


def _headless(config: Any) -> Any:
    """The model on the meta device, without an output head."""
    try:
        with torch.device("meta"):
            model = AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False)
    except Exception as error:  # A config that makes no model fails wherever its first bad value is used.
        raise SetupError(f"cannot run model type {config.model_type!r}: {type(error).__name__}: {error}") from error
    return model


def _vision_bytes(family: Family | None, target: LanguageCheckpoint, dtype: torch.dtype) -> int | None:
    if family is None:
        return 0
    vision = family.vision
    if (
        isinstance(family, Composed)
        or vision.tower
        or vision.projector
        or vision.encoder_model
        or vision.projector_model
    ):
        return None
    return (_headless(family.config).num_parameters() - _headless(target.config).num_parameters()) * dtype.itemsize


def _drafter(settings: Settings, target: LanguageCheckpoint, dtype: torch.dtype, device: torch.device) -> _Drafter:
    draft = None if settings.draft in DRAFT_KEYWORDS else Outline(settings.draft)
    if draft and not draft.keys() and _is_eagle(draft, target):
        return _unseen_eagle(draft, target, dtype)
    if settings.draft in ("auto", "mtp") and _may_hold_unseen_head(settings, target):
        return _Drafter(
            "head", settings.model, None, _token_bytes(target.config, 1, dtype, language_family(target.config))
        )
    choice = choose_drafter(settings, target, draft)
    if choice.model:
        model_bytes, shape = _memory(choice.model, dtype, device)
        return _Drafter("model", settings.draft, model_bytes, shape.all_block_bytes // PAGE)
    if assistant := choice.assistant:
        return _Drafter("head", settings.draft, _assistant_bytes(assistant, dtype), 0)
    if not (head := choice.head):
        return _Drafter("ngram" if choice.kind == "ngram" else "none", None, 0, 0)
    stored = head.checkpoint
    names = [name for name in stored.keys() if name.startswith(head.own_prefixes)]  # noqa: SIM118
    scheme = _packed_as(target, device) if stored.folder == target.checkpoint.folder else None
    size = weight_bytes(((name, stored.shape(name)) for name in names), scheme, dtype) if stored.has_tensors else None
    return _Drafter(
        "head", stored.name, size, _token_bytes(head.config, choice.window or head.layers, dtype, head.family)
    )


def _assistant_bytes(spec: AssistantSpec, dtype: torch.dtype) -> int:
    projections = 3 * spec.config.hidden_size * spec.target.hidden_size
    return (_headless(spec.config).num_parameters() + projections) * dtype.itemsize


def _is_eagle(draft: Outline, target: LanguageCheckpoint) -> bool:
    """Its tensors would tell for certain. The first EAGLE heads call themselves a Llama of one layer."""
    refuse_unbuilt_design(draft)
    config = draft.config
    if is_block_config(config):  # Its config says all.
        return False
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    fits = target.is_native and (config.get("num_hidden_layers"), config.get("hidden_size")) == (1, target.hidden_size)
    return "eagle" in names or "draft_vocab_size" in config or fits


def _unseen_eagle(draft: Outline, target: LanguageCheckpoint, dtype: torch.dtype) -> _Drafter:
    eagle = read_eagle_config(draft.name, draft.config)
    if not target.is_native:
        raise SetupError(f"draft heads need a target on Draftline's own decoder, not {target.config.model_type!r}")
    require_hidden_size(draft, eagle.hidden_size, target)
    return _Drafter("head", draft.name, None, _token_bytes(eagle.layer_config(), eagle.num_hidden_layers, dtype))


def _may_hold_unseen_head(settings: Settings, target: LanguageCheckpoint) -> bool:
    """Only tensors show MTP modules. Until they are here we take the config's word, or that of the settings."""
    checkpoint = target.checkpoint
    if checkpoint.has_tensors or not target.is_native or find_head(target):
        return False
    is_announced = any(table.get(key) for table in config_tables(checkpoint.config) for key in _MTP_KEYS)
    is_asked_for = settings.draft == "mtp" or bool(settings.speculation.tree)
    return (is_announced and not checkpoint.keys()) or (is_asked_for and not _is_folder(checkpoint))


def _is_folder(checkpoint: Checkpoint) -> bool:
    return Path(checkpoint.name).expanduser().is_dir()
