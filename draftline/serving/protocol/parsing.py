"""Reads a batch entry's decoding controls into the engine's request. The engine checks their ranges."""

import math
from collections import defaultdict
from typing import Any, get_args

import numpy as np

from draftline.config import Settings
from draftline.engine.request import ClientDrafts, Guide, GuideKind, Penalties, Returns, Sampling
from draftline.errors import InvalidRequest
from draftline.prompts.text.length import refuse_if_far_too_long
from draftline.prompts.text.tokenizer import ChatTokenizer, valid_unicode
from draftline.serving.output.answers import Delivery
from draftline.serving.protocol.chat_inputs import read_json
from draftline.serving.protocol.entries import Entry
from draftline.serving.protocol.words import WordReader, weights_for
from draftline_client.tensors import REFUSED, SAMPLING

_NO_END_ID = -1
_LONGEST_SALT = 1024
_BIASES = frozenset(tensor.name for tensor in SAMPLING if "_bias" in tensor.name)
_GUIDE_KINDS = (*get_args(GuideKind), "choice")


class RequestParser:
    def __init__(self, settings: Settings, tokenizer: ChatTokenizer) -> None:
        self._limits = settings.limits
        self._server = settings.server
        self._tokenizer = tokenizer
        self._words = WordReader(tokenizer, settings.limits)

    def controls(self, entry: Entry, vocab_size: int, context: int) -> dict[str, Any]:
        """The request's fields but for its prompt. They come first, as a prompt may take long to encode."""
        for tensor in REFUSED:
            if tensor.name in entry:
                raise InvalidRequest(f"{tensor.name} is not supported. {tensor.meaning}")
        end_id = entry.scalar("end_id")
        return {
            "max_tokens": entry.scalar("max_tokens"),
            "min_tokens": entry.scalar("min_tokens"),
            "num_draft_tokens": entry.scalar("num_draft_tokens"),
            "sampling": _sampling(entry),
            "penalties": _penalties(entry),
            "end_ids": None if end_id is None else () if end_id == _NO_END_ID else (end_id,),
            "stop_token_ids": tuple(id_ for id_ in entry.numbers("stop_token_ids") if id_ != _NO_END_ID),
            "keeps_end_token": entry.scalar("return_end_token"),
            "stop_ids": self._words.runs_of_word_list(entry, "stop_words_list"),
            "bad_ids": self._words.runs_of_word_list(entry, "bad_words_list")
            + self._words.runs_of_words(entry, "bad_words"),
            "logit_bias": self._logit_bias(entry, vocab_size),
            "guide": self._guide(entry),
            "client_drafts": _client_drafts(entry),
            "prediction": self._prediction(entry, context),
            "beam_width": self._sequence_count(entry, "beam_width"),
            "num_sequences": self._sequence_count(
                entry, "num_return_sequences" if "num_return_sequences" in entry else "beam_width"
            ),
            "length_penalty": entry.scalar("length_penalty"),
            "priority": entry.scalar("priority"),
            "cache_salt": _cache_salt(entry),
            "lora": entry.text("lora") or "",
            "returns": Returns(
                log_probs=entry.scalar("return_log_probs"),
                top_log_probs=entry.scalar("num_top_log_probs"),
                context_logits=entry.scalar("return_context_logits"),
                generation_logits=entry.scalar("return_generation_logits"),
                prompt_log_probs=entry.scalar("prompt_logprobs"),
            ),
        }

    def delivery(self, entry: Entry) -> Delivery:
        def switch(name: str) -> bool:
            return entry.scalar(name) if name in entry else getattr(self._server, name)

        is_chat = "messages" in entry or entry.scalar("from_messages")
        stream, single_response = entry.scalar("stream"), entry.scalar("single_response")
        if stream and single_response:
            raise InvalidRequest("stream needs a decoupled model, such as orchestrator; this call is unary")
        return Delivery(
            stream=stream,
            single_response=single_response,
            is_chat=is_chat,
            echo=not (is_chat or switch("exclude_input_in_output")),
            accumulate_tokens=switch("accumulate_tokens"),
            stop_words=self._words.words(entry, "stop_words"),
            keeps_stop_word=entry.scalar("include_stop_str_in_output"),
            skips_special_tokens=entry.scalar("skip_special_tokens"),
            is_parsed=bool(entry.scalar("tools")) or "thinking_budget" in entry or entry.scalar("parse_reasoning"),
            token_bytes=entry.scalar("return_token_bytes"),
            num_input_tokens=entry.scalar("return_num_input_tokens"),
            num_output_tokens=entry.scalar("return_num_output_tokens"),
            perf_metrics=entry.scalar("return_perf_metrics"),
        )

    def _sequence_count(self, entry: Entry, name: str) -> int:
        count, most = entry.scalar(name), self._limits.max_sequences
        if not 1 <= count <= most:
            raise InvalidRequest(f"{name} must lie between 1 and limits.max_sequences ({most}), got {count}")
        return count

    def _logit_bias(self, entry: Entry, vocab_size: int) -> dict[int, float]:
        if _BIASES.isdisjoint(entry):
            return {}
        bias: dict[int, float] = defaultdict(float)
        if "embedding_bias" in entry:
            dense = entry["embedding_bias"]
            if len(dense) not in (vocab_size, self._tokenizer.size):
                raise InvalidRequest(f"embedding_bias must have {vocab_size} entries, got {len(dense)}")
            ids = np.flatnonzero(dense)
            bias.update(zip(ids.tolist(), dense[ids].tolist(), strict=True))
        weights = weights_for(entry, "logit_bias_ids", "logit_bias_weights")
        by_id = zip(entry.numbers("logit_bias_ids"), weights, strict=True)
        by_word = self._words.word_bias(entry, "embedding_bias_words", "embedding_bias_weights")
        for id_, weight in (*by_id, *by_word):
            bias[id_] += weight
        return dict(bias)

    def _prediction(self, entry: Entry, context: int) -> tuple[int, ...]:
        if "prediction" not in entry:
            return ()
        text = entry.bounded_text("prediction", self._limits)
        refuse_if_far_too_long(text, "prediction", context, self._tokenizer.encode)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _guide(self, entry: Entry) -> Guide | None:
        kind: Any = entry.text("guided_decoding_guide_type")
        text = entry.bounded_text("guided_decoding_guide", self._limits)
        if not kind and not text:
            return None
        if kind not in _GUIDE_KINDS:
            raise InvalidRequest(
                f"guided_decoding_guide_type must be one of {', '.join(_GUIDE_KINDS)}, got {kind!r:.60}"
            )
        if kind == "choice":
            return Guide("regex", _one_of(read_json(text, "a choice guide", self._limits)))
        return Guide(kind, text, strict=entry.scalar("guided_decoding_strict"))


def _one_of(choices: Any) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise InvalidRequest(f"a choice guide must be a JSON list of one or more strings, got {choices!r:.60}")
    escapes = {ord(letter): f"\\x{{{ord(letter):x}}}" for letter in set(valid_unicode("".join(choices)))}
    return "|".join(choice.translate(escapes) for choice in choices)


def _sampling(entry: Entry) -> Sampling:
    """Greedy decoding drops these values, so the engine would never see a bad one."""
    temperature, top_k, top_p, min_p = map(entry.scalar, ("temperature", "top_k", "top_p", "min_p"))
    if not 0 <= temperature < math.inf:
        raise InvalidRequest(f"temperature must be a finite number from 0 up, got {temperature:g}")
    if top_k < 0:
        raise InvalidRequest(f"top_k must be 0 or more, got {top_k}")
    if not 0 <= top_p <= 1:
        raise InvalidRequest(f"top_p must lie between 0 and 1, got {top_p:g}")
    if not 0 <= min_p <= 1:
        raise InvalidRequest(f"min_p must lie between 0 and 1, got {min_p:g}")
    if temperature == 0 or top_k == 1 or top_k == top_p == min_p == 0:
        return Sampling(seed=entry.scalar("seed"))
    return Sampling(temperature, top_k, top_p or 1.0, entry.scalar("seed"), min_p)


def _penalties(entry: Entry) -> Penalties:
    scope = entry.text("penalty_scope") or "all"
    if scope not in ("all", "generated"):
        raise InvalidRequest(f"penalty_scope must be all or generated, got {scope!r:.60}")
    return Penalties(
        repetition=entry.scalar("repetition_penalty"),
        presence=entry.scalar("presence_penalty"),
        frequency=entry.scalar("frequency_penalty"),
        include_prompt=scope == "all",
    )


def _cache_salt(entry: Entry) -> str:
    salt = entry.text("cache_salt") or ""
    if len(salt) > _LONGEST_SALT:
        raise InvalidRequest(f"cache_salt must have at most {_LONGEST_SALT} characters, got {len(salt)}")
    return salt


def _client_drafts(entry: Entry) -> ClientDrafts | None:
    if "draft_input_ids" not in entry:
        if "draft_logits" in entry:
            raise InvalidRequest("draft_logits must come with draft_input_ids, got none")
        return None
    use_logits = entry.scalar("use_draft_logits")
    if use_logits and "draft_logits" not in entry:
        raise InvalidRequest("use_draft_logits with draft_input_ids needs draft_logits, got none")
    logits = None if use_logits is False else entry.get("draft_logits")
    return ClientDrafts(tuple(entry["draft_input_ids"].tolist()), logits, entry.scalar("draft_acceptance_threshold"))
