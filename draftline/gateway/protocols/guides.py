"""The ways in which requests spell a guide."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from draftline.gateway.errors import ApiError, NotBuilt
from draftline.gateway.protocols.base import Json, Keywords, given
from draftline.gateway.protocols.fields import Fields, Items

_ANY_OBJECT = {"type": "object"}


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="allow")  # "forbid" would make an error for each key.

    definition: Json = Field(_ANY_OBJECT, alias="schema")
    name: Any = None
    description: Any = None
    strict: bool | None = None

    def model_post_init(self, _: Any) -> None:
        if self.model_extra:  # A schema put one level too high would otherwise go unenforced.
            raise NotBuilt(next(iter(self.model_extra)))


class ResponseFormat(Fields):
    """Chat completions nest the schema in `json_schema`. Responses, Messages and llama.cpp's clients do not."""

    without_effect = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def guide(self) -> Keywords:
        if self.type == "text":
            return {}
        source = self.json_schema or self
        if source.definition is None and self.type == "json_schema":
            raise ApiError("a format of type json_schema needs json_schema.schema or schema", "response_format")
        schema = _ANY_OBJECT if source.definition is None else source.definition
        return given(json_schema=schema, strict=source.strict or None)


class StructuredOutputs(Fields):
    without_effect = frozenset({"disable_fallback"})
    not_built = {  # noqa: RUF012
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    def guides(self) -> dict[str, Keywords]:
        guides = given(json_schema=self.json_schema, regex=self.regex, choice=self.choice, grammar=self.grammar)
        found = {f"structured_outputs.{name.removesuffix('_schema')}": {name: guides[name]} for name in guides}
        if self.json_object:
            found["structured_outputs.json_object"] = {"json_schema": _ANY_OBJECT}
        if not found:
            problem = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise ApiError(problem, "structured_outputs")
        return found


_OPTION_OF_FIELD = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "regex": "regex",
    "grammar": "grammar",
}


class GuideFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    regex: str | None = None
    grammar: str | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        """By the name of the field."""
        return {"response_format": self.response_format}

    def guide(self) -> Keywords:
        names = _OPTION_OF_FIELD.keys() & self.model_fields_set
        guides = {name: {_OPTION_OF_FIELD[name]: getattr(self, name)} for name in names}
        guides |= {name: guide for name, form in self.formats().items() if form and (guide := form.guide())}
        if self.structured_outputs:
            guides |= self.structured_outputs.guides()
        if len(guides) > 1:
            raise ApiError(f"give one guide at most, got {' and '.join(sorted(guides))}", min(guides))
        return next(iter(guides.values()), {})
