"""Reads a row's decoding controls into the engine's request. The engine checks their ranges."""

import math
from collections import defaultdict
from typing import Any, get_args

import numpy as np

from draftline.config import Settings
from draftline.engine.request import ClientDrafts, Guide, GuideKind, Penalties, Returns, Sampling
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.answers import Delivery
from draftline.serving.protocol.entries import Row
from draftline.serving.protocol.words import WordReader, weights_for
from draftline_client.tensors import REFUSED

_NO_END_ID = -1


class RequestParser:
    def __init__(self, settings: Settings, tokenizer: ChatTokenizer) -> None:
        self._limits = settings.limits
        self._server = settings.server
        self._tokenizer = tokenizer
        self._words = WordReader(tokenizer, settings.limits)

    def controls(self, row: Row, vocab_size: int) -> dict[str, Any]:
        """The request's fields but for its prompt. They come first, as a prompt may take long to encode."""
        for tensor in REFUSED:
            if tensor.name in row:
                raise InvalidRequest(f"{tensor.name} is not supported. {tensor.meaning}")
        end_id = row.scalar("end_id")
        return {
            "max_tokens": row.scalar("max_tokens"),
            "min_tokens": row.scalar("min_tokens"),
            "num_draft_tokens": row.scalar("num_draft_tokens"),
            "sampling": _sampling(row),
            "penalties": _penalties(row),
            "end_ids": None if end_id is None else () if end_id == _NO_END_ID else (end_id,),
            "stop_ids": self._words.runs_of_word_list(row, "stop_words_list"),
            "bad_ids": self._words.runs_of_word_list(row, "bad_words_list")
            + self._words.runs_of_words(row, "bad_words"),
            "logit_bias": self._logit_bias(row, vocab_size),
            "guide": self._guide(row),
            "client_drafts": _client_drafts(row),
            "beam_width": self._sequence_count(row, "beam_width"),
            "num_sequences": self._sequence_count(
                row, "num_return_sequences" if "num_return_sequences" in row else "beam_width"
            ),
            "length_penalty": row.scalar("length_penalty"),
            "returns": Returns(
                log_probs=row.scalar("return_log_probs"),
                top_log_probs=row.scalar("num_top_log_probs"),
                context_logits=row.scalar("return_context_logits"),
                generation_logits=row.scalar("return_generation_logits"),
            ),
        }

    def delivery(self, row: Row) -> Delivery:
        def switch(name: str) -> bool:
            return row.scalar(name) if name in row else getattr(self._server, name)

        is_chat = "messages" in row or row.scalar("from_messages")
        stream, single_response = row.scalar("stream"), row.scalar("single_response")
        if stream and single_response:
            raise InvalidRequest("stream needs a decoupled model, such as orchestrator; this call is unary")
        return Delivery(
            stream=stream,
            single_response=single_response,
            is_chat=is_chat,
            echo=not (is_chat or switch("exclude_input_in_output")),
            accumulate_tokens=switch("accumulate_tokens"),
            stop_words=self._words.words(row, "stop_words"),
            token_bytes=row.scalar("return_token_bytes"),
            num_input_tokens=row.scalar("return_num_input_tokens"),
            num_output_tokens=row.scalar("return_num_output_tokens"),
            perf_metrics=row.scalar("return_perf_metrics"),
        )

    def _sequence_count(self, row: Row, name: str) -> int:
        count, most = row.scalar(name), self._limits.max_sequences
        if not 1 <= count <= most:
            raise InvalidRequest(f"{name} must lie between 1 and limits.max_sequences ({most}), got {count}")
        return count

    def _logit_bias(self, row: Row, vocab_size: int) -> dict[int, float]:
        bias: dict[int, float] = defaultdict(float)
        if "embedding_bias" in row:
            dense = row["embedding_bias"]
            if len(dense) not in (vocab_size, self._tokenizer.size):
                raise InvalidRequest(f"embedding_bias must have {vocab_size} entries, got {len(dense)}")
            ids = np.flatnonzero(dense)
            bias.update(zip(ids.tolist(), dense[ids].tolist(), strict=True))
        weights = weights_for(row, "logit_bias_ids", "logit_bias_weights")
        by_id = zip(map(int, row.get("logit_bias_ids", ())), weights, strict=True)
        by_word = self._words.word_bias(row, "embedding_bias_words", "embedding_bias_weights")
        for id_, weight in (*by_id, *by_word):
            bias[id_] += weight
        return dict(bias)

    def _guide(self, row: Row) -> Guide | None:
        kind: Any = row.text("guided_decoding_guide_type")
        text = row.text("guided_decoding_guide") or ""
        if not kind and not text:
            return None
        if kind not in get_args(GuideKind):
            raise InvalidRequest(
                f"guided_decoding_guide_type must be one of {', '.join(get_args(GuideKind))}, got {kind!r:.60}"
            )
        if len(text) > self._limits.max_prompt_bytes:
            raise InvalidRequest(
                f"guided_decoding_guide has {len(text)} characters, "
                f"above limits.max_prompt_bytes ({self._limits.max_prompt_bytes})"
            )
        return Guide(kind, text)


def _sampling(row: Row) -> Sampling:
    """Greedy decoding drops these values, so the engine would never see a bad one."""
    temperature, top_k, top_p = (row.scalar(name) for name in ("temperature", "top_k", "top_p"))
    if not 0 <= temperature < math.inf:
        raise InvalidRequest(f"temperature must be a finite number from 0 up, got {temperature:g}")
    if top_k < 0:
        raise InvalidRequest(f"top_k must be 0 or more, got {top_k}")
    if not 0 <= top_p <= 1:
        raise InvalidRequest(f"top_p must lie between 0 and 1, got {top_p:g}")
    if temperature == 0 or top_k == 1 or top_k == top_p == 0:
        return Sampling(seed=row.scalar("seed"))
    return Sampling(temperature, top_k, top_p or 1.0, row.scalar("seed"))


def _penalties(row: Row) -> Penalties:
    scope = row.text("penalty_scope") or "all"
    if scope not in ("all", "generated"):
        raise InvalidRequest(f"penalty_scope must be all or generated, got {scope!r:.60}")
    return Penalties(
        repetition=row.scalar("repetition_penalty"),
        presence=row.scalar("presence_penalty"),
        frequency=row.scalar("frequency_penalty"),
        include_prompt=scope == "all",
    )


def _client_drafts(row: Row) -> ClientDrafts | None:
    if "draft_input_ids" not in row:
        if "draft_logits" in row:
            raise InvalidRequest("draft_logits must come with draft_input_ids, got none")
        return None
    use_logits = row.scalar("use_draft_logits")
    if use_logits and "draft_logits" not in row:
        raise InvalidRequest("use_draft_logits with draft_input_ids needs draft_logits, got none")
    logits = None if use_logits is False else row.get("draft_logits")
    return ClientDrafts(tuple(row["draft_input_ids"].tolist()), logits, row.scalar("draft_acceptance_threshold"))
