"""The JSON objects of a generation request, in which each field is honoured, refused or mere bookkeeping."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Fraction = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16, fail_fast=True),
    BeforeValidator(as_list),
]


class Fields(BaseModel):
    """A known field that is null has its default."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True, extra="forbid")

    bookkeeping: ClassVar[Collection[str]] = ()
    """The fields that cannot change the answer, which are dropped."""
    unsupported: ClassVar[Mapping[str, Any]] = {}
    """Other servers' fields, each with the value that asks for nothing. Any other value is refused."""

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, data: Any) -> Any:
        if type(data) is not dict:
            return data
        names = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for key, value in data.items():
            if key in names:
                if value is not None:
                    kept[key] = value
            elif key not in cls.bookkeeping and not cls._is_neutral(key, value):
                return {**kept, key: value}  # One is enough to refuse it, and a million would be slow.
        return kept

    @classmethod
    def _is_neutral(cls, key: str, value: Any) -> bool:
        return key in cls.unsupported and value in (None, cls.unsupported[key])


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The path of a field, and what is wrong with it. A field that is not supported comes first."""
    problems = error.errors(include_input=False)
    if extra := next((one for one in problems if one["type"] == "extra_forbidden"), None):
        return ".".join(map(str, extra["loc"]))[:200], "This route does not support that."
    keys = problems[0]["loc"]
    path = (str(key) for key in keys if isinstance(key, int) or (key.isidentifier() and key != "str"))
    return ".".join(path), f"{problems[0]['msg'].removeprefix('Value error, ')}."
