"""`v1/audio/transcriptions`. It becomes a plain request to the model, whose answer is rewritten."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import orjson
from pydantic import Field

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.api.openai.parameters import BOOKKEEPING, BadParameter
from loadbay.failures.request_errors import InferenceFailure
from loadbay.model import BadRequest, Request
from loadbay.models.llm.request_fields import Fields


def form_fields(call: Call) -> dict[str, Any]:
    """The file as bytes, and the other fields as text. An empty one counts as left out."""
    if not call.has_form or call.form_encoded:
        raise BadParameter("file", "Send a multipart form, as `curl -F file=@speech.wav -F model=NAME` does.")
    return {
        name: field.content if name == "file" else field.content.decode(errors="replace").strip()
        for name, field in call.fields.items()
        if field.content or name == "file"
    }


class Transcription(Fields):
    task: ClassVar[str] = "automatic-speech-recognition"
    bookkeeping: ClassVar[Collection[str]] = BOOKKEEPING
    unsupported: ClassVar[Mapping[str, Any]] = {"stream": "false"}

    file: bytes = Field(min_length=1)
    language: str | None = Field(None, max_length=100)
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=1, strict=False)

    def request(self, headers: Mapping[str, str]) -> Request:
        """A form, as the model's own route takes it."""
        settings: dict[str, Any] = {"language": self.language} if self.language else {}
        if self.temperature:
            settings |= {"temperature": self.temperature, "do_sample": True}
        parameters = {"parameters": orjson.dumps({"generate_kwargs": settings})} if settings else {}
        return Request(self.file, headers, {"data": self.file, **parameters})

    def blamed(self, error: Exception) -> Exception:
        """The model's refusal of a setting, under the name that the client gave it."""
        if not isinstance(error, BadRequest):
            return error
        if "`generate_kwargs`" in str(error) and (self.language or self.temperature):
            name = "language" if self.language else "temperature"
            return BadParameter(name, "This model has no such setting. Leave it out.")
        if self.language and "language" in str(error):
            return BadParameter("language", str(error))
        return error

    def rewritten(self, name: str, answer: Answer) -> Answer:
        try:
            text = orjson.loads(answer.body)["text"].strip()
        except (ValueError, TypeError, LookupError, AttributeError):
            raise InferenceFailure(f"{name} did not answer in the form of the task {self.task}.") from None
        if self.response_format == "text":
            return replace(answer, body=f"{text}\n".encode(), media_type="text/plain; charset=utf-8")
        return replace(answer, body=orjson.dumps({"text": text}), media_type="application/json")
