"""Refuses a request that the loop could not serve, before it gets near the batch."""

import math
from collections.abc import Collection

import numpy as np

from draftline.config import Settings
from draftline.engine.request import Request
from draftline.errors import InvalidRequest
from draftline.kernels.controls import MAX_TOP_LOG_PROBS
from draftline.prompts.prompt import NO_ID, Prompt
from draftline.rounds.batch_config import SCORED_TOKENS, BatchConfig

_LARGEST = 1e9
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Validator:
    def __init__(
        self, settings: Settings, config: BatchConfig, max_context: int, live_vocab: int | None = None
    ) -> None:
        self._live_vocab = min(live_vocab or config.vocab_size, config.vocab_size)
        self._limits, self._config, self._max_context = settings.limits, config, max_context
        self._max_drafts = settings.speculation.max_draft_tokens

    def answer_length(self, request: Request) -> int:
        """`max_tokens`, cut to the room that the context has. Raises if anything is wrong."""
        self._check_prompt(request.prompt)
        self._check_spans(request)
        self._check_numbers(request)
        self._check_words(request)
        self._check_combination(request)
        positions = request.prompt.position_ids
        shift = 0 if positions is None else max(int(positions.max()) + 1 - positions.shape[1], 0)
        room = self._max_context - len(request.prompt) - shift
        if room < 1:
            raise InvalidRequest(
                f"the prompt takes {len(request.prompt) + shift} tokens, but the context holds "
                f"{self._max_context}, the answer included"
            )
        length = room if request.max_tokens is None else min(max(request.max_tokens, 1), room)
        if request.client_drafts:
            length = min(length, len(request.client_drafts.ids) + 1)
        returns = request.returns
        rows = returns.context_logits * len(request.prompt) + returns.generation_logits * length
        size = rows * request.num_sequences * self._config.vocab_size * 4
        if size > self._limits.max_logits_bytes:
            raise InvalidRequest(
                f"return_context_logits and return_generation_logits would take {size} bytes; "
                f"limits.max_logits_bytes is {self._limits.max_logits_bytes}"
            )
        return length

    def _check_prompt(self, prompt: Prompt) -> None:
        config, given = self._config, 0 if prompt.rows is None else len(prompt.rows)
        if not len(prompt):
            raise InvalidRequest("the prompt is empty: it has no tokens")
        self._check_ids("input_ids", [id_ for id_ in prompt.ids[:given].tolist() if id_ != NO_ID])
        self._check_ids("input_ids", prompt.ids[given:].tolist())
        layers = 0 if prompt.layer_rows is None else len(prompt.layer_rows)
        _require(layers <= config.added_layers, "layer_embeds", f"for at most {config.added_layers} layers", layers)
        expected = {
            "input_embeds": (prompt.rows, (min(given, len(prompt)), config.hidden_size)),
            "position_ids": (prompt.position_ids, (3, given)),
            "layer_embeds": (prompt.layer_rows, (layers, given, config.hidden_size)),
        }
        for name, (values, shape) in expected.items():
            if values is not None:
                _require(
                    tuple(values.shape) == shape and given > 0, name, f"of shape {list(shape)}", list(values.shape)
                )
        for name, rows in (("input_embeds", prompt.rows), ("layer_embeds", prompt.layer_rows)):
            if rows is not None:
                peak = max(abs(float(bound)) for bound in rows.aminmax())
                _require(math.isfinite(peak), name, f"finite in the model's {config.dtype}", peak)
        if prompt.position_ids is not None:
            _require(prompt.position_ids.min() >= 0, "position_ids", "0 or more", prompt.position_ids.min())

    def _check_spans(self, request: Request) -> None:
        """Tokens that see each other are read in one round."""
        if not (spans := request.prompt.spans):
            return
        longest, returns = max(map(len, spans)), request.returns
        problem = f"an image's {longest} tokens see each other, and so are read in one round"
        if longest > self._config.max_batch_tokens:
            raise InvalidRequest(f"{problem}, but engine.max_batch_tokens is {self._config.max_batch_tokens}")
        if longest > SCORED_TOKENS and (returns.context_logits or returns.prompt_log_probs is not None):
            raise InvalidRequest(f"{problem}, but one that returns the prompt's scores holds {SCORED_TOKENS}")
        if request.client_drafts and spans[-1].stop == len(request.prompt):
            raise InvalidRequest("a prompt that comes with draft tokens must not end with an image's tokens")

    def _check_numbers(self, request: Request) -> None:
        sampling, penalties, sequences = request.sampling, request.penalties, self._limits.max_sequences
        returns, most_alternatives = request.returns, min(MAX_TOP_LOG_PROBS, self._config.vocab_size)
        ranges: dict[str, tuple[float | None, float, float]] = {
            "max_tokens": (request.max_tokens, 1 if returns.prompt_log_probs is None else 0, math.inf),
            "min_tokens": (
                request.min_tokens,
                0,
                self._max_context if request.max_tokens is None else request.max_tokens,
            ),
            "num_draft_tokens": (request.num_draft_tokens, 0, self._max_drafts),
            "temperature": (sampling.temperature, 0, _LARGEST),
            "top_k": (sampling.top_k, 0, math.inf),
            "top_p": (sampling.top_p, 1e-9, 1),
            "min_p": (sampling.min_p, 0, 1),
            "repetition_penalty": (penalties.repetition, 1e-9, _LARGEST),
            "presence_penalty": (penalties.presence, -_LARGEST, _LARGEST),
            "frequency_penalty": (penalties.frequency, -_LARGEST, _LARGEST),
            "length_penalty": (request.length_penalty, -20, 20),
            "beam_width": (request.beam_width, 1, sequences),
            "num_return_sequences": (
                request.num_sequences,
                1,
                request.beam_width if request.beam_width > 1 else sequences,
            ),
            "num_top_log_probs": (returns.top_log_probs, 0, most_alternatives),
            "prompt_logprobs": (returns.prompt_log_probs, 0, most_alternatives),
        }
        if drafts := request.client_drafts:
            ranges["the length of draft_input_ids"] = (len(drafts.ids), 0, self._max_drafts)
            ranges["draft_acceptance_threshold"] = (drafts.threshold, 1e-9, 1)
        if request.edits:
            ranges["the number of edited embedding rows"] = (len(request.edits.ids), 1, self._config.max_edit_rows)
        for name, (value, low, high) in ranges.items():
            if value is not None and not low <= value <= high:
                _require(False, name, f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}", value)

    def _check_words(self, request: Request) -> None:
        limits = self._limits
        for name, words in (("stop words", request.stop_ids), ("bad words", request.bad_ids)):
            # A word given as text has two spellings: as typed, and after a space.
            _require(len(words) <= 2 * limits.max_words, name, f"at most {limits.max_words}", len(words))
            for word in words:
                _require(
                    1 <= len(word) <= limits.max_word_length, name, f"1 to {limits.max_word_length} ids each", len(word)
                )
                self._check_ids(name, word)
        self._check_ids("end_id", request.end_ids or ())
        count = len(request.stop_token_ids)
        _require(count <= limits.max_words, "stop_token_ids", f"at most limits.max_words ({limits.max_words})", count)
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_ids("logit_bias_ids", request.logit_bias)
        for weight in request.logit_bias.values():
            _require(weight <= _FLOAT32_MAX, "embedding_bias and logit_bias_weights", "finite or -inf", weight)
        banned = {token for token, weight in request.logit_bias.items() if weight == -math.inf}
        banned.update(word[0] for word in request.bad_ids if len(word) == 1)
        if sum(token < self._live_vocab for token in banned) == self._live_vocab:
            raise InvalidRequest(f"the bias and the bad words ban all {self._live_vocab} tokens; allow at least one")
        if drafts := request.client_drafts:
            self._check_ids("draft_input_ids", drafts.ids)
            if drafts.logits is not None:
                shape = [len(drafts.ids), self._config.vocab_size]
                _require(
                    list(drafts.logits.shape) == shape, "draft_logits", f"of shape {shape}", list(drafts.logits.shape)
                )
                _require(np.isfinite(drafts.logits.max(axis=1)).all(), "draft_logits", "finite or -inf", "NaN or inf")

    def _check_combination(self, request: Request) -> None:
        is_beam_search = request.beam_width > 1
        clashes = {
            "beam_width above 1 and sampling": is_beam_search and request.sampling.temperature,
            "beam_width above 1 and guided_decoding_guide": is_beam_search and request.guide,
            "beam_width above 1 and draft_input_ids": is_beam_search and request.client_drafts,
            "guided_decoding_guide and min_tokens above 1": request.guide and request.min_tokens > 1,
        }
        for pair, is_asked in clashes.items():
            if is_asked:
                raise InvalidRequest(f"{pair} cannot be combined")

    def _check_ids(self, name: str, ids: Collection[int]) -> None:
        """Not with NumPy, whose every operation on a long prompt would give up the GIL and wait for it."""
        size = self._config.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            _require(False, name, f"token ids from 0 to {size - 1}", [next(int(i) for i in ids if not 0 <= i < size)])


def _require(holds: object, name: str, expected: str, found: object) -> None:
    if not holds:
        raise InvalidRequest(f"{name} must be {expected}, got {found}")
