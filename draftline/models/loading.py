"""Picks the decoder for a checkpoint."""

import logging

import torch

from draftline.errors import SetupError
from draftline.models.decoder import Decoder, NativeDecoder
from draftline.models.files.formats import config_tables
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.families import FAMILIES


def load_decoder(language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Ids from `live_vocab` on are padding."""
    try:
        if language.is_native:
            decoder = NativeDecoder(language, live_vocab, device, dtype)
            config = language.checkpoint.config
            language.require_all_read(len(config_tables(config)) > 1 and config.get("model_type") not in FAMILIES)
            if language.has_fp8_cache:
                _warn_of_cache_scales(language)
            return decoder
        from draftline.models.transformers_backend.decoder import TransformersDecoder  # Slow to import.

        logging.getLogger(__name__).warning(
            "%s runs through transformers' forward: slower, without CUDA graphs, and not bit-exact%s",
            language.checkpoint.name,
            f"; its {language.scheme} weights are expanded" if language.scheme else "",
        )
        return TransformersDecoder(language, live_vocab, device, dtype)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"the weights of {language.checkpoint.name} do not fit in the free memory of {device}; "
            "free the GPU, or choose a smaller model or dtype"
        ) from error


def _warn_of_cache_scales(language: LanguageCheckpoint) -> None:
    if any(name.endswith((".k_scale", ".v_scale", ".kv_scale")) for name in language.checkpoint.keys()):  # noqa: SIM118
        logging.getLogger(__name__).warning(
            "the k_scale and v_scale of %s are not used: the FP8 cache takes its range from the weights",
            language.checkpoint.name,
        )
