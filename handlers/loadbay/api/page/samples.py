"""A request for each model to try, as the parts of a `curl` command. The page's script adds the URL."""

import json
import shlex
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple
from urllib.parse import quote
from zlib import compress, crc32

from loadbay.api.model_metadata import Entries, signature_of, takes_bytes, task_of
from loadbay.config.pipeline_tasks import PIPELINE_TASKS

_MOST_WRITTEN_VALUES = 64
_TEXT = "This is a sample."
_JSON = "application/json"
_DEPLOYMENT = "deployment/1.0"


class Sample(NamedTuple):
    arguments: str
    """Those of curl that give the body, quoted for the shell."""
    source: str = ""
    """A command whose output is piped to curl."""
    note: str = ""


def route_of(name: str, entry: Mapping[str, Any], archive: str) -> str:
    """What follows `/predictions/` in the model's URL, on a server that has one archive."""
    version = entry.get("version") or name.rpartition("-")[2]
    if archive == _DEPLOYMENT and entry.get("task") == "handler" and name.endswith(f"-{version}"):
        parts = [name.removesuffix(f"-{version}"), version]
    elif archive.startswith(f"{name}/"):  # Alone, the name might mean the archive's default model.
        parts = [*archive.split("/"), name]
    else:
        parts = [name]
    return "/".join(quote(part, safe="", errors="replace") for part in parts)


def sample_for(name: str, models: Entries) -> Sample:
    task = task_of(name, models)
    if task != "tensor":
        return _of_task(task)
    signature = signature_of(name, models)
    if signature["inputs"] and not takes_bytes(signature):
        return _of_tensors(signature["inputs"])
    return _UNKNOWN_TENSORS


def _sending(media_type: str, body: str, source: str = "", note: str = "") -> Sample:
    return Sample(shlex.join(["-H", f"Content-Type: {media_type}", "--data-binary", body]), source, note)


_UNKNOWN = _sending(
    _JSON, "@input.json", note="Only this model's own code knows what it takes. Put a request in input.json."
)
_UNKNOWN_TENSORS = _UNKNOWN._replace(
    note="Put a request in input.json. A sample is shown once a model has loaded with a warmup in its entry."
)


def _of_tensors(inputs: Sequence[Mapping[str, Any]]) -> Sample:
    """Ones, as in the warm-up. A body that is too long to read is written by Python."""
    is_short = sum(prod(_shape(one)) for one in inputs) <= _MOST_WRITTEN_VALUES
    texts = {json.dumps(one["name"]): _as_json(one) if is_short else _as_python(one) for one in inputs}
    fields = ", ".join(f"{name}: {text}" for name, text in texts.items())
    body = f"{{{fields}}}" if len(texts) > 1 else next(iter(texts.values()))
    if is_short:
        return _sending(_JSON, body)
    return _sending(_JSON, "@-", shlex.join(["python3", "-c", f"import json; print(json.dumps({body}))"]))


def _shape(tensor: Mapping[str, Any]) -> list[int]:
    return [max(1, size) for size in tensor["shape"]]


def _value(datatype: str) -> object:
    return {"BYTES": _TEXT, "BOOL": True}.get(datatype, 1 if "INT" in datatype else 1.0)


def _as_json(tensor: Mapping[str, Any]) -> str:
    value = _value(tensor["datatype"])
    for size in reversed(_shape(tensor)):
        value = [value] * size
    return json.dumps(value)


def _as_python(tensor: Mapping[str, Any]) -> str:
    text = repr(_value(tensor["datatype"]))
    for size in reversed(_shape(tensor)):
        text = f"[{text}] * {size}" if size > 1 else f"[{text}]"
    return text


@cache
def _of_task(task: str | None) -> Sample:
    image = b64encode(_grey_png()).decode()
    if task == "image-classification":
        return _sending("image/png", "@-", f"echo {image} | base64 -d")
    if task in ("text-classification", "text-embedding"):
        return _sending("text/plain", _TEXT)
    if task == "text-ranking":
        return _sending(_JSON, json.dumps({"query": "What is this?", "texts": [_TEXT, "This is another."]}))
    if task == "text-generation":
        return _sending(
            _JSON, json.dumps({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}})
        )
    if task == "fill-mask":
        note = "Use the model's own mask token, which may be <mask>."
        return _sending("text/plain", "This is a [MASK].", note=note)
    return _of_pipeline(task, image) if task in PIPELINE_TASKS else _UNKNOWN


def _of_pipeline(task: str, image: str) -> Sample:
    pipeline = PIPELINE_TASKS[task]
    parameters = {"candidate_labels": ["cat", "dog"]} if "candidate_labels" in pipeline.parameters else {}
    if pipeline.inputs in ("audio", "video"):
        file = "sound.wav" if pipeline.inputs == "audio" else "video.mp4"
        fields = [
            "-F",
            f"data=@{file}",
            *(["-F", f"parameters={json.dumps(parameters)}"] if parameters else []),
        ]
        return Sample(shlex.join(fields), note=f"Name a file of your own in place of {file}.")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    inputs = {
        "text": _TEXT,
        "image": image,
        "image pair": [image, image],
        "document": {"image": image, "question": "What is this?", "word_boxes": [["sample", [0, 0, 9, 9]]]},
        "table": {"table": {"animal": ["cat", "dog"]}, "query": "Which animal is first?"},
        "questions": {
            "state": _TEXT,
            "questions": {"sample": {"type": "noul", "instructions": "Is it one?"}},
        },
        "chat": [{"role": "user", "content": parts}],
    }[pipeline.inputs]
    return _sending(
        _JSON, json.dumps({"inputs": inputs, **({"parameters": parameters} if parameters else {})})
    )


def _grey_png(edge: int = 64) -> bytes:
    """Written here, since the frontend does not import Pillow."""
    header = edge.to_bytes(4, "big") * 2 + bytes([8, 0, 0, 0, 0])
    chunks = [b"IHDR" + header, b"IDAT" + compress((b"\0" + b"\x80" * edge) * edge), b"IEND"]
    framed = ((len(one) - 4).to_bytes(4, "big") + one + crc32(one).to_bytes(4, "big") for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
