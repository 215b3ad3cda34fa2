"""Which drafter the settings ask for. Reads no weights, so the orchestrator can size its batch state from it."""

from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

from draftline.config import Settings
from draftline.devices import draft_device, target_device
from draftline.errors import SetupError
from draftline.models.checkpoint import refuse_adapter
from draftline.models.families import recurrent_shape
from draftline.models.heads.assistant import AssistantSpec, describe_assistant
from draftline.models.heads.spec import HeadSpec, describe_head, find_head
from draftline.models.language import Checkpoint, LanguageCheckpoint
from draftline_ops.tree import DraftTree

_MAX_TREE_NODES = 127


@dataclass(frozen=True)
class DrafterChoice:
    kind: Literal["none", "ngram", "model", "eagle", "vanilla", "block", "assistant"]
    head: HeadSpec | None = None
    model: LanguageCheckpoint | None = None
    tree: DraftTree | None = None
    window: int = 0
    """Vanilla MTP drafts this many tokens in every round."""
    assistant: AssistantSpec | None = None

    @property
    def has_cache(self) -> bool:
        return bool(self.head or self.model)

    @property
    def most_drafts(self) -> int | None:
        """In a round, if the drafter has a limit."""
        return self.head.block.most_drafts if self.head and self.head.block else None

    @property
    def feature_layers(self) -> tuple[int, ...]:
        if self.assistant:
            return (self.assistant.target.config.num_hidden_layers,)
        return self.head.feature_layers if self.head else ()


def choose_drafter(settings: Settings, target: LanguageCheckpoint, draft: Checkpoint | None = None) -> DrafterChoice:
    """`draft` stands in for the checkpoint that the settings name."""
    choice = _choose(settings, target, draft)
    if not settings.speculation.tree:
        return choice
    if recurrent_shape(target.config):
        raise SetupError(f"speculation.tree is not built for a hybrid model such as {settings.model}; leave it unset")
    if choice.kind != "eagle":
        raise SetupError(f"speculation.tree needs a head that reuses one module; the drafter is {choice.kind!r}")
    try:
        tree = DraftTree.from_choices(settings.speculation.tree)
    except ValueError as error:
        raise SetupError(f"speculation.tree: {error}") from error
    if tree.size > _MAX_TREE_NODES:
        raise SetupError(f"speculation.tree has {tree.size} nodes; the limit is {_MAX_TREE_NODES}")
    return DrafterChoice("eagle", choice.head, tree=tree)


def follows_confidence(settings: Settings, target: LanguageCheckpoint, choice: DrafterChoice) -> bool:
    """Whether rounds can have dynamic trees or a budget."""
    speculation = settings.speculation
    is_fixed = choice.tree or speculation.num_draft_tokens is not None or speculation.relaxed
    is_built = choice.kind == "eagle" and not recurrent_shape(target.config)
    is_beside = draft_device(settings) == target_device(settings)
    return is_built and is_beside and not is_fixed


def _choose(settings: Settings, target: LanguageCheckpoint, draft: Checkpoint | None) -> DrafterChoice:
    match settings.draft:
        case "none":
            return DrafterChoice("none")
        case "ngram":
            return DrafterChoice("ngram")
        case "auto" | "mtp":
            head = find_head(target)
            if head is None and settings.draft == "mtp":
                raise SetupError(
                    f"{settings.model} holds no MTP modules and no bundled head fits it; "
                    "train one with `draftline train-head`, or use --draft ngram"
                )
            return _with_head(head, settings) if head else DrafterChoice("ngram")
    refuse_adapter(settings.draft, "a drafter")
    draft = draft or Checkpoint(settings.draft)
    if assistant := describe_assistant(draft, target):
        if draft_device(settings) != target_device(settings):
            raise SetupError(
                f"{draft.name} reads the target's cache, and so needs its device; leave draft_device unset"
            )
        return DrafterChoice("assistant", assistant=assistant)
    if head := describe_head(draft, target):
        return _with_head(head, settings)
    model = LanguageCheckpoint(draft, settings.engine.random_weights, kv_cache_dtype=settings.engine.kv_cache_dtype)
    if recurrent_shape(model.config):
        raise SetupError(f"{draft.name} is a hybrid model, which cannot be a draft model; use --draft auto")
    _require_same_tokens(model.checkpoint, target.checkpoint)
    return DrafterChoice("model", model=model)


def _with_head(head: HeadSpec, settings: Settings) -> DrafterChoice:
    speculation, modules = settings.speculation, len(head.prefixes)
    if head.block:
        if speculation.mtp_mode != "auto":
            raise SetupError(
                f"speculation.mtp_mode is not for a block drafter such as {head.checkpoint.name}; unset it"
            )
        return DrafterChoice("block", head)
    if speculation.mtp_mode == "eagle" or (speculation.mtp_mode == "auto" and modules == 1):
        return DrafterChoice("eagle", head)
    if head.format in ("eagle", "eagle3"):
        raise SetupError(
            f"speculation.mtp_mode 'vanilla' needs MTP modules, but {head.checkpoint.name} is an EAGLE head"
        )
    return DrafterChoice(
        "vanilla", head, window=speculation.num_draft_tokens or min(modules, speculation.max_draft_tokens)
    )


def _require_same_tokens(draft: Checkpoint, target: Checkpoint) -> None:
    files = [checkpoint.folder / "tokenizer.json" for checkpoint in (draft, target)]
    if not all(file.exists() for file in files):
        return
    ours, theirs = (Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=False) for file in files)
    differing = sum(theirs.get(token) != number for token, number in ours.items())
    if differing > len(ours) // 10:  # Models of one family differ in a few special tokens.
        raise SetupError(
            f"draft model {draft.name} has another tokenizer than the target: "
            f"{differing} of its {len(ours)} tokens have other ids"
        )
