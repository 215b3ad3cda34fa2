"""What a caller asks of the engine."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from draftline.prompts.prompt import EmbeddingEdits, Prompt

GuideKind = Literal["json", "json_schema", "regex", "ebnf_grammar"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    include_prompt: bool = True
    """Whether the prompt's ids count. Rows without an id never do."""

    @property
    def active(self) -> bool:
        return (self.repetition, self.presence, self.frequency) != (1.0, 0.0, 0.0)


@dataclass(frozen=True)
class Guide:
    kind: GuideKind
    text: str = ""
    strict: bool = False
    """Whether a schema's keyword that cannot be enforced is refused."""


@dataclass(frozen=True, eq=False)
class ClientDrafts:
    """Drafts made by the caller. The answer is their accepted prefix and one token more."""

    ids: tuple[int, ...]
    logits: np.ndarray | None = None
    """float32 [k, V]: selects the ratio test."""
    threshold: float | None = None
    """Fixed bar for the ratio test. None draws it, which keeps the target's distribution."""


@dataclass(frozen=True)
class Returns:
    log_probs: bool = False
    top_log_probs: int = 0
    context_logits: bool = False
    generation_logits: bool = False
    prompt_log_probs: int | None = None
    """Scores the prompt's tokens, each with so many alternatives."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    max_tokens: int | None = None
    """None is whatever the context has room for. 0 only scores the prompt."""
    min_tokens: int = 0
    num_draft_tokens: int | None = None
    """0 is plain decoding; None leaves it to the engine."""
    sampling: Sampling = Sampling()
    penalties: Penalties = Penalties()
    end_ids: tuple[int, ...] | None = None
    """None is the model's own. An end token is left out of the answer, unless `keeps_end_token`."""
    stop_token_ids: tuple[int, ...] = ()
    """More end tokens, which may also cut a guide short."""
    keeps_end_token: bool = False
    stop_ids: tuple[tuple[int, ...], ...] = ()
    """Runs of ids that end the answer and stay in it. Stop words as text are `Detokenizer`'s work."""
    bad_ids: tuple[tuple[int, ...], ...] = ()
    logit_bias: dict[int, float] = field(default_factory=dict)
    guide: Guide | None = None
    edits: EmbeddingEdits | None = None
    """Applied to every id that is looked up, so not to the prompt's given rows."""
    client_drafts: ClientDrafts | None = None
    prediction: tuple[int, ...] = ()
    """Ids that the caller expects the answer to repeat: a source of suffix drafts."""
    num_sequences: int = 1
    beam_width: int = 1
    """Above 1, the best `num_sequences` beams arrive whole at the end, best first."""
    length_penalty: float = 0.0
    returns: Returns = Returns()
    priority: int = 0
    """Lower is served sooner and preempted later."""
    cache_salt: str = ""
    """Only requests with the same salt share cached prefixes."""
    lora: str = ""
    """The name of an adapter in `lora.adapter_dir`."""
