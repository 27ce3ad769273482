"""What a request may ask of a text task, under the names of transformers and text-embeddings-inference."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from loadbay.config.schema import AnyCase
from loadbay.model import BadRequest

INPUT_OPTIONS = ("truncate", "truncation", "truncation_direction", "max_length", "padding")


class TextOptions(BaseModel):
    """A task reads `INPUT_OPTIONS`, and those of the others that it names."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    truncate: bool | None = None
    truncation: (
        Literal[True, False, "longest_first", "only_first", "only_second", "do_not_truncate"] | None
    ) = None
    truncation_direction: Annotated[Literal["left", "right"] | None, AnyCase] = None
    max_length: PositiveInt | None = None
    padding: Literal[True, False, "longest", "max_length", "do_not_pad"] | None = None
    """Padding is masked, so no value changes an answer."""

    top_k: PositiveInt | None = None
    """Given as null, it asks for every class."""
    function_to_apply: Annotated[Literal["softmax", "sigmoid", "none"] | None, AnyCase] = None
    raw_scores: bool | None = None
    top_n: PositiveInt | None = None
    return_text: bool | None = None
    normalize: bool | None = None
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float"] | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "TextOptions":
        try:
            options = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise BadRequest(f"`{first['loc'][0]}`: {first['msg']}.") from None
        if options.raw_scores and options.function_to_apply not in (None, "none"):
            raise BadRequest("Send either `raw_scores` or `function_to_apply`, not both.")
        if options.truncate is not None and options.allows_cut != options.truncate:
            raise BadRequest("Send either `truncate` or `truncation`, not both.")
        return options

    @property
    def allows_cut(self) -> bool | None:
        """None if the request does not say. As in transformers, a `max_length` alone allows it."""
        if self.truncation is not None:
            return self.truncation not in (False, "do_not_truncate")
        return True if self.truncate is None and self.max_length else self.truncate

    @property
    def activation(self) -> str | None:
        return "none" if self.raw_scores else self.function_to_apply


NO_OPTIONS = TextOptions.model_construct()
