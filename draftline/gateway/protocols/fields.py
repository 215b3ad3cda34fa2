"""What becomes of the fields that a body's model does not declare."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from draftline.gateway.errors import NotBuilt

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list in a body. An error for each of a million bad items would hold the GIL for seconds."""

_MOST_NOTES = 1000
_noted: set[str] = set()


def note_ignored(what: str, name: str) -> None:
    """Once for each name. Clients choose the names, so their number and length are bounded."""
    note = f"{what} {name!r:.80}"
    if note not in _noted and len(_noted) < _MOST_NOTES:
        _noted.add(note)
        log.warning("the gateway ignores the %s", note)


class Fields(BaseModel):
    """Null counts as absent. An unknown field is ignored and logged, since clients keep adding them."""

    model_config = ConfigDict(allow_inf_nan=False)

    without_effect: ClassVar[frozenset[str]] = frozenset({"cache_control"})
    """Known, and no part of the answer."""
    not_built: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """These would change the answer, so are refused, except with the listed values, which ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() - _known_names(cls)):
            if name not in cls.not_built:
                note_ignored("unknown field", name)
            elif given[name] not in cls.not_built[name]:
                raise NotBuilt(name)
        return given


@cache
def _known_names(kind: type[Fields]) -> frozenset[str]:
    return kind.without_effect | {field.alias or name for name, field in kind.model_fields.items()}
