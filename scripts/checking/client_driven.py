"""Speculation run by the client: it asks one model for drafts and hands them to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from draftline_client import Answer, Client, InvalidRequestError
from draftline_client.errors import error_for
from draftline_client.inputs import Arrays, prompt_inputs

_PROMPT_OPTIONS = ("prompt", "messages", "images")


class TextModels:
    """The models that turn text into ids and back."""

    def __init__(self, url: str, preprocessor: str, postprocessor: str) -> None:
        self._triton = triton.InferenceServerClient(url)
        self._preprocessor = preprocessor
        self._postprocessor = postprocessor

    def with_ids_for_words(self, options: dict[str, Any], pad_id: int | None) -> dict[str, Any]:
        """The loop sees only ids, so its control must stop at the same ids, not at text."""
        options = dict(options)
        inputs = {"QUERY": np.array([[b"."]], object)}
        for name, option in (("STOP_WORDS_DICT", "stop_words"), ("BAD_WORDS_DICT", "bad_words")):
            inputs[name] = np.array([[word.encode() for word in options.pop(option) or [""]]], object)
        for name, id_ in (("END_ID", options["end_id"]), ("PAD_ID", pad_id)):
            if id_ is not None:
                inputs[name] = np.array([[id_]], np.int32)
        result = self._infer(self._preprocessor, inputs)
        return options | {
            "end_id": result.as_numpy("OUT_END_ID").item(),
            "stop_ids": _runs(result.as_numpy("STOP_WORDS_IDS")[0]),
            "bad_ids": _runs(result.as_numpy("BAD_WORDS_IDS")[0]),
        }

    def encode(self, request: dict[str, Any]) -> list[int]:
        if request.get("images"):
            raise InvalidRequestError("the client-driven mode sends ids alone; leave out --url-draft for images")
        inputs = prompt_inputs(request.get("prompt"), {"messages": request.get("messages")})
        return self._infer(self._preprocessor, inputs).as_numpy("input_ids")[0].tolist()

    def decode(self, ids: list[int]) -> str:
        inputs = {"TOKENS_BATCH": np.array([[ids]], np.int32), "SEQUENCE_LENGTH": np.array([[len(ids)]], np.int32)}
        return self._infer(self._postprocessor, inputs).as_numpy("OUTPUT")[0].decode() if ids else ""

    def _infer(self, model: str, arrays: Arrays) -> Any:
        inputs = [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        try:
            return self._triton.infer(model, inputs)
        except InferenceServerException as error:
            raise error_for(f"{model}: {error.message()}") from error


@dataclass(frozen=True)
class ClientDrivenLoop:
    text_models: TextModels
    draft: Client
    target: Client
    passes_draft_logits: bool

    def generate(self, *, num_draft_tokens: int, max_tokens: int, **request: Any) -> Answer:
        prompt = self.text_models.encode(request)
        options = {name: value for name, value in request.items() if name not in _PROMPT_OPTIONS}
        answer = Answer("", [], rounds=-1)  # The prompt's pass does not count as a round.
        ids = answer.token_ids
        while answer.finish_reason is None:
            count = min(num_draft_tokens, max_tokens - len(ids) - 1) if ids else 0
            drafts = self._drafts(prompt + ids, count, options)
            draft_ids = drafts.get("draft_input_ids", [])
            reply = self.target.generate(input_ids=prompt + ids, max_tokens=len(draft_ids) + 1, **options, **drafts)
            answer.rounds += 1
            answer.draft_tokens += len(draft_ids)
            answer.accepted_draft_tokens += reply.accepted_draft_tokens
            if _extend_to_stop_word(ids, reply.token_ids, options["stop_ids"]) or reply.finish_reason == "stop":
                answer.finish_reason = "stop"
            elif len(ids) >= max_tokens or not reply.token_ids:
                answer.finish_reason = "length"
        answer.text = self.text_models.decode(ids)
        return answer

    def _drafts(self, ids: list[int], count: int, options: dict[str, Any]) -> dict[str, Any]:
        if not count:
            return {}
        options = options | {"return_generation_logits": self.passes_draft_logits, "return_context_logits": False}
        reply = self.draft.generate(input_ids=ids, max_tokens=count, **options)
        return {"draft_input_ids": reply.token_ids, "draft_logits": reply.generation_logits} if reply.token_ids else {}


def _extend_to_stop_word(ids: list[int], new_ids: list[int], stop_runs: Sequence[list[int]]) -> bool:
    """The target cannot see a stop word that began in an earlier call."""
    for id_ in new_ids:
        ids.append(id_)
        if any(ids[-len(run) :] == run for run in stop_runs):
            return True
    return False


def _runs(word_list: np.ndarray) -> list[list[int]]:
    ids, ends = word_list.tolist()
    return [ids[start:end] for start, end in pairwise([0, *(end for end in ends if end > 0)])]
