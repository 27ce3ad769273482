"""`v1/embeddings` and `v1/rerank`. Each becomes a plain request to the model, whose answer is rewritten."""

from abc import abstractmethod
from base64 import b64encode
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from loadbay.answer import TOKENS_HEADER, Answer
from loadbay.api.openai.parameters import BadParameter
from loadbay.config.schema import AnyCase
from loadbay.failures.request_errors import InferenceFailure
from loadbay.models.tasks.texts import MAX_TEXTS


def _texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "send texts, since token ids from another tokenizer mean nothing to this model. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    if isinstance(value, list) and len(value) > MAX_TEXTS:
        raise ValueError(
            f"a request holds at most {MAX_TEXTS} texts. In LangChain, set chunk_size={MAX_TEXTS}"
        )
    return [value] if isinstance(value, str) else value


def _document(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


class Retrieval(BaseModel):
    """A request's parameters. An unknown one is refused, since it might have changed the answer."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    task: ClassVar[str]
    model: str | None = None
    user: str | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    truncation_direction: Annotated[Literal["left", "right"] | None, AnyCase] = None

    @classmethod
    def read(cls, data: dict[str, Any]) -> "Retrieval":
        try:
            given = {
                key: value for key, value in data.items() if value is not None or key not in cls.model_fields
            }
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = (
                "This server does not support that" if first["type"] == "extra_forbidden" else first["msg"]
            )
            param = str(first["loc"][0])[:80]
            raise BadParameter(param, f"{problem.removeprefix('Value error, ')}.") from None

    @abstractmethod
    def body(self) -> dict[str, Any]:
        """The request as the model's task takes it."""

    def _options(self, *names: str) -> dict[str, Any]:
        """The parameters that the task reads under the same names."""
        shared = {"prompt_name", "truncate", "truncation_direction"}
        return {name: value for name, value in self if name in {*shared, *names} and value not in (None, "")}

    @abstractmethod
    def _reply(self, result: Any) -> dict[str, Any]: ...

    def rewritten(self, name: str, answer: Answer) -> Answer:
        """The model's answer in this route's shape. Raises `BadParameter` or `InferenceFailure`."""
        try:
            reply = {"model": name, **self._reply(orjson.loads(answer.body))}
        except (ValueError, TypeError, LookupError):
            raise InferenceFailure(f"{name} did not answer in the form of the task {self.task}.") from None
        count = answer.headers.get(TOKENS_HEADER, "")
        if count.isdecimal():
            reply["usage"] = {"prompt_tokens": int(count), "total_tokens": int(count)}
        body = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
        return replace(answer, body=body, media_type="application/json")


class Embeddings(Retrieval):
    task = "text-embedding"
    input: Annotated[list[str], Field(min_length=1, fail_fast=True), BeforeValidator(_texts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None

    def body(self) -> dict[str, Any]:
        return {"text": self.input, **self._options("normalize")}

    def _reply(self, result: Any) -> dict[str, Any]:
        vectors = np.array(result, dtype="<f4")
        if vectors.ndim != 2 or len(vectors) != len(self.input):
            raise ValueError
        width = vectors.shape[1]
        if self.dimensions not in (None, width):
            raise BadParameter("dimensions", f"This model's vectors have {width}, and are not shortened.")
        encoded = [
            b64encode(one.tobytes()).decode() if self.encoding_format == "base64" else one for one in vectors
        ]
        data = [
            {"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(encoded)
        ]
        return {"object": "list", "data": data}


class Rerank(Retrieval):
    task = "text-ranking"
    query: str
    documents: list[Annotated[str, BeforeValidator(_document)]] = Field(min_length=1, fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    raw_scores: bool | None = None

    def body(self) -> dict[str, Any]:
        return {"query": self.query, "texts": self.documents, **self._options("raw_scores")}

    def _reply(self, result: Any) -> dict[str, Any]:
        results = [{"index": one["index"], "relevance_score": one["score"]} for one in result[: self.top_n]]
        if self.return_documents:
            for one in results:
                one["document"] = {"text": self.documents[one["index"]]}
        return {"results": results}
