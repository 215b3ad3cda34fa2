"""What every table of the settings file has in common."""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, WrapValidator, model_validator


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, values: Any, info: ValidationInfo) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"unknown setting {name!r}; {cls._advice(name, (info.context or {}).get('top', cls))}")
        return values

    @classmethod
    def _advice(cls, name: str, top: type["Section"]) -> str:
        homes = top._homes()
        nearest = difflib.get_close_matches(name.rpartition(".")[2], homes, n=1, cutoff=0)[0]
        if nearest in cls.model_fields:
            return f"did you mean {nearest!r}?"
        if table := homes[nearest]:
            return f"did you mean '{table}.{nearest}'?"
        return f"did you mean {nearest!r}, which stands above the first table?"

    @classmethod
    def _homes(cls, table: str = "") -> dict[str, str]:
        """Each setting in this table or below it, with its table's dotted name."""
        homes = dict.fromkeys(cls.model_fields, table)
        for name, field in cls.model_fields.items():
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Section):
                    homes |= kind._homes(f"{table}.{name}".lstrip("."))
        return homes


def _beside_settings_file(value: str, info: ValidationInfo) -> str:
    """Makes a local path absolute; hub ids, module names and keywords stay as they are."""
    file, colon, name = value.partition(":")
    try:
        path = (info.context or {}).get("folder", Path()) / Path(file).expanduser()
        is_local = bool(file) and path.exists() and (not colon or file.endswith(".py"))
    except (OSError, RuntimeError) as error:  # Such as too long a name, or the home of an unknown user.
        raise ValueError(f"cannot look for {file!r:.80}: {getattr(error, 'strerror', error)}") from error
    return f"{path.absolute()}{colon}{name}" if is_local else value


Location = Annotated[str, AfterValidator(_beside_settings_file)]
"""A hub id, a plug-in reference or a path, which may be relative to the settings file."""


def _folder_beside_settings_file(value: str, info: ValidationInfo) -> str:
    if not value or "\0" in value:
        raise ValueError(f"must be a folder's path, got {value!r:.80}")
    return str(((info.context or {}).get("folder", Path()) / os.path.expanduser(value)).absolute())  # noqa: PTH111


Folder = Annotated[str, AfterValidator(_folder_beside_settings_file)]
"""A path that need not exist yet, and may be relative to the settings file."""


def keywords_or_location(keywords: tuple[str, ...]) -> WrapValidator:
    """A folder that happens to have a keyword's name does not take its place."""
    return WrapValidator(lambda value, as_location: value if value in keywords else as_location(value))
