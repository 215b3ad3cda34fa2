"""What every table of the settings file has in common."""

import difflib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(name, cls._known_names(), n=1, cutoff=0)
                raise ValueError(f"unknown setting {name!r}; did you mean {nearest[0]!r}?")
        return values

    @classmethod
    def _known_names(cls) -> list[str]:
        names = list(cls.model_fields)
        for table, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                names += [f"{table}.{name}" for name in type(field.default).model_fields]
        return names


def _beside_settings_file(value: str, info: ValidationInfo) -> str:
    """Makes a local path absolute; hub ids, module names and keywords stay as they are."""
    file, colon, name = value.partition(":")
    path = (info.context or {}).get("folder", Path()) / Path(file).expanduser()
    is_local = path.exists() and (not colon or file.endswith(".py"))
    return f"{path.absolute()}{colon}{name}" if is_local else value


Location = Annotated[str, AfterValidator(_beside_settings_file)]
"""A hub id, a plug-in reference or a path, which may be relative to the settings file."""
