"""The fields that every generating route takes, and the client options that they stand for."""

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field

from draftline.gateway.protocols.base import Job, Keywords, given
from draftline.gateway.protocols.fields import Items
from draftline.gateway.protocols.guides import GuideFields
from draftline.gateway.served_model import ServedModel

_SAME_NAME = {
    *("max_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("priority", "cache_salt", "num_draft_tokens", "embedding_overlay"),
}
_RANDOM_SEED = -1


class GenerationRequest(GuideFields):
    """The server checks the ranges."""

    without_effect = frozenset(
        {
            *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "cache_control", "guided_decoding_backend"),
        }
    )
    not_built = {  # noqa: RUF012
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "allowed_token_ids": (),
        "logits_processors": ([],),
        "truncate_prompt_tokens": (),
        "spaces_between_special_tokens": (True,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (),
        "guided_whitespace_pattern": (),
        "chat_template": (),
        "documents": ([],),
        "mm_processor_kwargs": ({},),
        "lora_request": (),
    }
    takes_model_defaults: ClassVar[bool] = True
    """If not, only with `server.generation_defaults`."""

    model: str | None = None
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop: str | Items[str] = Field(default_factory=list)

    # As in vLLM.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    repetition_penalty: float | None = None
    bad_words: Items[str] | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int | None = None
    cache_salt: str | None = Field(None, min_length=1)

    # Draftline's own.
    num_draft_tokens: int | None = None
    embedding_overlay: str | None = None

    @abstractmethod
    async def job(self, model: ServedModel) -> Job: ...

    async def options(self, model: ServedModel, usual: Keywords | None = None, **own: object) -> Keywords:
        """The protocol's `own` fields go before the shared ones, those before the model's, and those before `usual`."""
        options: Keywords = {"temperature": 1, "return_cached_tokens": True} | (usual or {})
        if self.takes_model_defaults or model.settings.server.generation_defaults:
            options |= (await model.info())["sampling_defaults"]
        options |= {name: getattr(self, name) for name in _SAME_NAME & self.model_fields_set}
        options |= self.guide() | given(lora=model.resolve(self.model), **own)
        # On the wire, a top_p of 0 keeps every token.
        options["top_k"] = 1 if options.get("top_p") == 0 else max(options.get("top_k", 0), 0) or None
        if self.seed not in (None, _RANDOM_SEED):
            options["seed"] = (self.seed or 0) % 2**64
        if stop_words := [word for word in self.stop_words() if word]:
            options |= {"stop_words": stop_words, "include_stop_str_in_output": self.include_stop_str_in_output}
        if options.get("presence_penalty") or options.get("frequency_penalty"):
            options["penalty_scope"] = "generated"  # These two leave the prompt out; a repetition penalty counts it.
        # Each tensor costs both ends time, so what the server takes for granted is left out.
        return {name: value for name, value in options.items() if value not in (None, [])}

    def stop_words(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
