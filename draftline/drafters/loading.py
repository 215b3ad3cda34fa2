"""Builds the chosen drafter on its device."""

from draftline.config import Settings
from draftline.devices import draft_device, dtype_on, target_device
from draftline.drafters.choice import DrafterChoice
from draftline.drafters.draft_model import ModelDrafter
from draftline.drafters.heads.block import BlockDrafter
from draftline.drafters.heads.dynamic_tree import DynamicTreeDrafter
from draftline.drafters.heads.tree import TreeDrafter
from draftline.drafters.heads.vanilla import VanillaDrafter
from draftline.drafters.mirror import MirroredDrafter
from draftline.drafters.ngram import NgramDrafter
from draftline.models.decoder import Decoder, NativeDecoder, load_table_and_output
from draftline.models.heads.blocks.head import BlockHead
from draftline.models.heads.head import DraftHead
from draftline.models.language import LanguageCheckpoint
from draftline.models.loading import load_decoder
from draftline.rounds.stages import Drafter


def load_drafter(
    settings: Settings, choice: DrafterChoice, target: LanguageCheckpoint, live_vocab: int, beside: Decoder | None
) -> tuple[Drafter | None, Decoder | None]:
    """Returns the drafter and, if it is a whole model, its decoder. `beside` is the target, if in this process.
    An assistant is not built here, but with its target."""
    device, hook = draft_device(settings), settings.embeddings.hook
    dtype, is_apart = dtype_on(device, settings), device != target_device(settings)
    drafter: Drafter
    decoder = None
    if choice.model:
        decoder = load_decoder(choice.model, live_vocab, device, dtype)
        is_twin = choice.model.hidden_size == target.hidden_size and choice.model.fingerprint == target.fingerprint
        config = target.checkpoint.config
        drafter = ModelDrafter(decoder, is_twin, config.get("image_token_id", config.get("image_token_index")), hook)
    elif choice.head:
        if isinstance(beside, NativeDecoder) and not is_apart:
            table, output = beside.table, beside.output
        else:
            table, output = load_table_and_output(target, live_vocab, device, dtype)
        parts = choice.head, table, output, live_vocab, target.random_weights
        rounding = target.rounding if choice.head.checkpoint.folder == target.checkpoint.folder else None
        if choice.kind == "block":
            drafter = BlockDrafter(BlockHead(*parts), hook)
        elif choice.kind == "vanilla":
            drafter = VanillaDrafter(DraftHead(*parts, rounding), hook, choice.window)
        else:
            drafter = (TreeDrafter if choice.tree else DynamicTreeDrafter)(DraftHead(*parts, rounding), hook)
    else:
        return NgramDrafter() if choice.kind == "ngram" else None, None
    return MirroredDrafter(drafter, device, dtype) if is_apart else drafter, decoder
