"""A stored tensor that nothing reads is an error: the model would run without a part of itself."""

import re
from collections.abc import Iterable

from draftline.errors import SetupError

_HARMLESS = re.compile(
    r"""(^|\.)(
        inv_freq | (cos|sin)_cached | position_ids | logn_tensor  # Buffers that follow from the config.
        | (attn|attention)\.(masked_bias|bias|causal_mask)
        | _extra_state                                            # Left by Transformer Engine.
        | (k|v|kv)_(scale|zero_point)                             # For a quantised KV cache.
        | lm_head\.weight                                         # A second copy.
    )$
    | ^(v_head|value_head|score|classifier|medusa_head)\.         # Heads for other tasks.
    """,
    re.VERBOSE,
)


def require_all_read(unread: Iterable[str], checkpoint: str, reader: str) -> None:
    if names := sorted(name for name in unread if not _HARMLESS.search(name)):
        examples = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        raise SetupError(
            f"{checkpoint} holds tensors that {reader} does not read: {examples}. It would run without them, "
            "so check that config.json describes these weights, and remove any that are spare"
        )


def require_layers_whole(unread: Iterable[str], read: Iterable[str], checkpoint: str, reader: str) -> None:
    """For a part that may be taken from a larger model: only what is stored inside a layer that it uses is missed."""
    layers = tuple(name.removesuffix("weight") for name in read if name.endswith(".weight"))
    require_all_read((name for name in unread if name.startswith(layers)), checkpoint, reader)
