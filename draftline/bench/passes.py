"""One pass over a data set, and what it says about a draft length."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from draftline.bench.datasets import Conversation
from draftline_client import Answer, RequestError

_USUAL_MAX_TOKENS = 128

Keywords = dict[str, Any]
"""A request, as the client's `generate` takes it."""
Generate = Callable[..., Answer]
Outcome = Answer | RequestError


@dataclass(frozen=True)
class Pass:
    outcomes: list[list[Outcome]]
    """For each conversation, one for each turn that could be asked."""
    seconds: float

    @property
    def answers(self) -> list[Answer]:
        return [outcome for turns in self.outcomes for outcome in turns if isinstance(outcome, Answer)]

    def figures(self) -> dict[str, float]:
        answers = self.answers
        tokens = sum(len(answer.token_ids) for answer in answers)
        after_first = tokens - sum(bool(answer.token_ids) for answer in answers)
        drafted = sum(answer.draft_tokens for answer in answers)
        return {
            "tokens": tokens,
            "drafted": drafted,
            "acceptance": sum(answer.accepted_draft_tokens for answer in answers) / max(drafted, 1),
            "tokens_per_round": after_first / max(sum(answer.rounds for answer in answers), 1),
            "tokens_per_second": tokens / self.seconds,
        }


@dataclass(frozen=True)
class Workload:
    conversations: Sequence[Conversation]
    max_tokens: int | None
    concurrency: int

    def run(self, generate: Generate, label: str, reference: Pass | None = None) -> Pass:
        """Later turns follow the reference's answers, so that every pass sends the same requests."""

        def converse(index: int) -> list[Outcome]:
            return self._converse(generate, self.conversations[index], reference.outcomes[index] if reference else None)

        count, started = len(self.conversations), time.perf_counter()
        with ThreadPoolExecutor(self.concurrency) as pool:
            outcomes = list(tqdm(pool.map(converse, range(count)), label, count, leave=False, disable=None))
        return Pass(outcomes, time.perf_counter() - started)

    def paired_turns(self, reference: Pass, other: Pass) -> Iterator[tuple[str, str, Outcome, Outcome]]:
        """Each turn's name, its prompt, and its outcome in both passes."""
        for conversation, expected, got in zip(self.conversations, reference.outcomes, other.outcomes, strict=True):
            for number, turn in enumerate(zip(conversation.turns, expected, got, strict=False), start=1):
                yield f"{conversation.origin}, turn {number}", *turn

    def asked(self, done: Pass) -> Iterator[tuple[str, Keywords, Outcome]]:
        """The requests of a pass that followed no reference, each with its row's name and its outcome."""
        for conversation, outcomes in zip(self.conversations, done.outcomes, strict=True):
            for turn, outcome in enumerate(outcomes):
                yield conversation.origin, self._request(conversation, outcomes[:turn]), outcome

    def _converse(self, generate: Generate, conversation: Conversation, script: list[Outcome] | None) -> list[Outcome]:
        outcomes: list[Outcome] = []
        followed = script or outcomes
        for turn in range(len(conversation.turns)):
            try:
                outcomes.append(generate(**self._request(conversation, followed[:turn])))
            except RequestError as error:
                outcomes.append(error)
            if not isinstance(followed[turn], Answer):
                break
        return outcomes

    def _request(self, conversation: Conversation, earlier: Sequence[Outcome]) -> Keywords:
        first, *later = conversation.turns
        max_tokens = self.max_tokens or conversation.max_tokens or _USUAL_MAX_TOKENS
        request = {"images": conversation.images or None, "max_tokens": max_tokens}
        if conversation.is_raw:
            return request | {"prompt": first}
        parts = [{"type": "image"}] * len(conversation.images) + [{"type": "text", "text": first}]
        messages = [*conversation.messages] or [{"role": "user", "content": parts if conversation.images else first}]
        replies = [answer.text.strip() for answer in earlier if isinstance(answer, Answer)]
        for reply, text in zip(replies, later, strict=False):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": text}]
        return request | {
            "messages": messages,
            "tools": conversation.tools,
            "chat_template_kwargs": conversation.variables,
        }
