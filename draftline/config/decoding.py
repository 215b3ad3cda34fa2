"""The tables of the settings file that the engine reads."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from draftline.config.section import Folder, Location, Section


class RelaxedSettings(Section):
    top_k: PositiveInt = 10
    """A draft passes only if it is among this many likeliest tokens..."""
    delta: float = Field(default=0.6, ge=0, le=1)
    """...and its probability is within this much of the best one's."""
    begin_token: NonNegativeInt | None = None
    """The id that turns relaxed acceptance on. Unset relaxes throughout."""
    end_token: NonNegativeInt | None = None
    """The id that turns it off."""

    @model_validator(mode="after")
    def _markers_come_in_pairs(self) -> Self:
        if (self.begin_token is None) != (self.end_token is None):
            raise ValueError("set both begin_token and end_token, or neither")
        return self


class SpeculationSettings(Section):
    num_draft_tokens: NonNegativeInt | None = None
    """Draft length for requests that do not say. Unset chooses one each round."""
    max_draft_tokens: int = Field(default=8, ge=1, le=31)
    """The most that a request may ask for."""
    suffix_draft_tokens: int = Field(default=31, ge=0, le=31)
    """The most drafts taken from text that an answer is repeating. 0 is off."""
    tree_draft_tokens: int | None = Field(default=None, ge=0, le=31)
    """The most drafts in a dynamic tree. 0 is off. Unset is 31 with CUDA graphs, and otherwise 0."""
    share_drafts: bool = False
    """Let a large batch spend a round's drafts on the requests whose head is surest, where that is quicker."""
    mtp_mode: Literal["auto", "vanilla", "eagle"] = "auto"
    """`vanilla` runs one module per draft, `eagle` reuses one. `auto` is `eagle` for a lone module."""
    tree: list[list[NonNegativeInt]] | None = None
    """Static tree choices: each is a path of child ranks from the root."""
    relaxed: RelaxedSettings | None = None
    """Accept drafts that are merely likely. This changes answers."""
    head_poll_seconds: NonNegativeFloat = 2.0
    """How often to look for a replaced head in the folder that `draft` names. 0 never looks."""
    record_dir: Folder | None = None
    """Keep users' prompts, images and answers in this folder, for `train-head` and `bench`. Unset keeps nothing."""
    record_gib: PositiveFloat = 1.0
    """Cap on that record. The oldest requests make way."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.num_draft_tokens or 0) > self.max_draft_tokens:
            raise ValueError(f"num_draft_tokens is above max_draft_tokens ({self.max_draft_tokens})")
        if self.tree and self.relaxed:
            raise ValueError("relaxed acceptance works on chains; remove either tree or relaxed")
        return self


class EngineSettings(Section):
    max_batch_size: PositiveInt = 128
    """Sequences decoded at once; more wait in the queue."""
    max_batch_tokens: PositiveInt = 2048
    """Tokens in a prefill round; longer prompts are prefilled in chunks. It sets the gaps in streams meanwhile."""
    max_context: PositiveInt | None = None
    """Prompt plus answer. Unset is the model's own limit. Either is cut to what the KV pool holds."""
    kv_cache_gib: PositiveFloat | None = None
    """Cap on the KV pool. Unset takes most of a GPU's free memory, or 2 GiB on a CPU."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` is `dtype`. `fp8` holds twice the tokens of 16 bits, and changes the model's answers."""
    prefix_cache: bool = True
    """Reuse the KV entries of prompts that begin alike."""
    snapshot_gib: PositiveFloat = 3
    """For a hybrid model's prefix cache: memory for copies of the recurrent state, beside the KV pool."""
    cuda_graphs: bool = True
    """Replay rounds as CUDA graphs."""
    capture_all_graphs: bool = False
    """Capture the graphs for every draft length that a request may name at start, instead of on first use."""
    random_weights: bool = False
    """Draw the decoder's weights instead of reading them. For timing a shape only."""


class EmbeddingSettings(Section):
    overlay_dir: Location | None = None
    """Folder of `NAME.safetensors` overlays that requests pick by name."""
    hook: Location | None = None
    """`module:function`, called as `function(ids, positions, rows)`; returns the rows to use."""
    max_edit_rows: PositiveInt = 4096
    """Edited table rows held at once, over all running requests."""
