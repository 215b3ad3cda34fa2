"""Turns a request into sequences, on the caller's thread."""

import dataclasses
import time

import numpy as np
import torch

from draftline.config import Settings
from draftline.drafters.choice import DrafterChoice
from draftline.engine.adapter_store import AdapterStore
from draftline.engine.kv_cache.prefix_hashes import PrefixHashes
from draftline.engine.output import Listener, Usage
from draftline.engine.request import Request
from draftline.engine.sampling.guides import GuideCompiler
from draftline.engine.sampling.logits_processors import LogitsProcessors
from draftline.engine.sequence import Sequence
from draftline.engine.validation import Validator
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.rounds.batch_config import BatchConfig

_COLDEST = 1e-5
"""Below this temperature, scaled logits could overflow; the sample is the argmax anyway."""


class InputProcessor:
    def __init__(
        self,
        settings: Settings,
        config: BatchConfig,
        drafter: DrafterChoice,
        tokenizer: ChatTokenizer,
        guides: GuideCompiler,
        adapters: AdapterStore,
        max_context: int,
    ) -> None:
        self._settings, self._config, self._drafter = settings, config, drafter
        self._end_ids = tuple(token for token in tokenizer.end_ids if token < config.vocab_size)
        self._validator = Validator(settings, config, max_context, tokenizer.size)
        self._guides, self._adapters = guides, adapters
        self._replaced_heads = 0

    def note_new_head(self) -> None:
        """Later requests pass over cached prefixes, whose drafter's entries an earlier head wrote."""
        self._replaced_heads += 1

    def sequences(self, request: Request, listener: Listener) -> list[Sequence]:
        arrival_ns = time.monotonic_ns()
        request = self._normalise(request)
        max_tokens = self._validator.answer_length(request)
        end_ids = frozenset(self._end_ids if request.end_ids is None else request.end_ids).union(request.stop_token_ids)
        if request.guide:  # A grammar says that it is complete by allowing only these.
            end_ids |= set(self._end_ids)
        draft_limit, is_adaptive = self._draft_limit(request)
        # A drafter with a cache fills it only for requests that draft, so those cannot use others' blocks.
        fills_draft_cache = draft_limit > 0 and self._drafter.has_cache
        adapter = self._adapters.get(request.lora)
        digests = request.edits and request.edits.digest, adapter and adapter.digest
        salt = repr((fills_draft_cache and 1 + self._replaced_heads, digests, request.cache_salt)).encode()
        block_hashes = PrefixHashes(request.prompt, salt).of if self._settings.engine.prefix_cache else lambda _: []
        processors = LogitsProcessors.of(request, end_ids, self._config.vocab_size)
        alike = listener, max_tokens, end_ids, block_hashes, draft_limit, is_adaptive, fills_draft_cache, processors
        count = 1 if request.beam_width > 1 else request.num_sequences
        guides = [
            self._guides.compile(request.guide, request.cache_salt) if request.guide else None for _ in range(count)
        ]
        return [
            Sequence(request, n, *alike, guide, Usage(arrival_ns=arrival_ns), adapter) for n, guide in enumerate(guides)
        ]

    def _normalise(self, request: Request) -> Request:
        prompt, dtype = request.prompt, getattr(torch, self._config.dtype)
        if prompt.rows is not None or prompt.layer_rows is not None or getattr(prompt.ids, "dtype", None) != np.int32:
            rows, layer_rows = (
                None if part is None else part.to("cpu", dtype) for part in (prompt.rows, prompt.layer_rows)
            )
            prompt = dataclasses.replace(
                prompt, ids=np.asarray(prompt.ids, dtype=np.int32), rows=rows, layer_rows=layer_rows
            )
            request = dataclasses.replace(request, prompt=prompt.with_spans(self._config.span_token))
        if 0 < request.sampling.temperature < _COLDEST:
            request = dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, temperature=0.0))
        drafts = request.client_drafts
        if drafts and drafts.logits is not None and drafts.logits.ndim == 2:
            # A draft model may pad the same vocabulary differently.
            logits = drafts.logits[:, : self._config.vocab_size]
            logits = np.pad(logits, [(0, 0), (0, self._config.vocab_size - logits.shape[1])], constant_values=-np.inf)
            request = dataclasses.replace(request, client_drafts=dataclasses.replace(drafts, logits=logits))
        return request

    def _draft_limit(self, request: Request) -> tuple[int, bool]:
        """How many drafts may follow the sequence, and whether the engine may choose fewer."""
        drafter, asked = self._drafter, request.num_draft_tokens
        if asked is None:
            asked = self._settings.speculation.num_draft_tokens
        if drafter.kind == "none" or request.client_drafts or request.beam_width > 1:
            return 0, False
        if drafter.tree:
            return drafter.tree.cumsum[-1 if asked is None else min(asked, drafter.tree.depth)], False
        if drafter.window:
            return drafter.window if asked is None else min(asked, drafter.window), False
        return (self._config.max_drafts, True) if asked is None else (asked, False)
