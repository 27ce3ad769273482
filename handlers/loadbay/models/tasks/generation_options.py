"""What a plain generation request may hold beside its text, as Hugging Face's clients send it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from loadbay.model import BadRequest, Request
from loadbay.models.llm.request_fields import Fields, Fraction, RepetitionPenalty, StopStrings, first_problem
from loadbay.models.llm.sampling import Sampling
from loadbay.models.tasks.texts import text_or_json

_NAMES = {"parameters", "stream", "cache_salt"}
_RANDOM = {"temperature", "top_k", "top_p"}


class Parameters(Fields):
    """Those of text-generation-inference."""

    unsupported: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(["details", "decoder_input_details", "watermark"], False),
        **dict.fromkeys(["best_of", "typical_p", "num_beams", "num_return_sequences"], 1),
        **dict.fromkeys(["frequency_penalty", "top_n_tokens"], 0),
        **dict.fromkeys(["adapter_id", "grammar", "truncate"]),
    }

    max_new_tokens: int | None = Field(None, ge=1)
    return_full_text: bool | None = None
    do_sample: bool | None = None
    temperature: float = Field(1, ge=0)
    top_k: int = Field(0, ge=0)
    top_p: Fraction = 1
    repetition_penalty: RepetitionPenalty = 1
    seed: int | None = None
    stop: StopStrings = Field([])

    def applied_to(self, defaults: Sampling) -> Sampling:
        given = self.model_fields_set & {*_RANDOM, "repetition_penalty", "seed", "stop"}
        sampling = replace(defaults, temperature=defaults.temperature or 1, include_stop_str_in_output=True)
        sampling = replace(sampling, **{key: getattr(self, key) for key in given})
        samples = bool(given & _RANDOM) if self.do_sample is None else self.do_sample
        return sampling if samples else replace(sampling, temperature=0)


class Options(Fields):
    unsupported: ClassVar[Mapping[str, Any]] = {"stream": False}

    parameters: Parameters | None = None
    """With these, the answer is Hugging Face's JSON."""
    cache_salt: str = ""


def read_options(request: Request) -> tuple[Options, Request]:
    """A JSON object's options, and the request without them."""
    if request.files:
        return Options(), request
    data = text_or_json(Request(request.body, request.headers))  # A parsed request passes for a class's.
    if not isinstance(data, dict) or _NAMES.isdisjoint(data):
        return Options(), request
    try:
        options = Options.model_validate({name: data[name] for name in _NAMES & data.keys()})
    except ValidationError as error:
        path, problem = first_problem(error)
        advice = " Use `v1/completions`." if path == "stream" else ""
        raise BadRequest(f"`{path}`: {problem}{advice}") from None
    return options, Request({name: value for name, value in data.items() if name not in _NAMES})
