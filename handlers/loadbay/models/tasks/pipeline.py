"""The tasks that run through `transformers.pipeline`, in the form of Hugging Face's own endpoints."""

import re
import wave
from base64 import b64encode
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from io import BytesIO
from math import isfinite, prod
from typing import Any

import numpy as np
import torch
from PIL import Image

from loadbay.answer import Answer, encode
from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import PIPELINE_TASKS, valid_parameters
from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.model import BadRequest, Model, Request
from loadbay.models.tasks.bodies import BODY_FIELDS, check_share, noting_a_cut, require_body, starts_like_json
from loadbay.models.tasks.fields import is_read_by_class, known_fields, one_of
from loadbay.models.tasks.fitting import run_as_given, run_fitted
from loadbay.models.tasks.fitting.run import MAX_ANSWER_VALUES, Run, refuse_over, with_each
from loadbay.models.tasks.fitting.token_limits import positions_of
from loadbay.models.tasks.media_input import Sound
from loadbay.models.tasks.pipeline_inputs import read_inputs
from loadbay.models.tasks.task import Task
from loadbay.models.tasks.texts import text_or_json
from loadbay.models.tasks.warmup import has_default_step, probe_passes, run_sample, sample_file

MAX_PAIRS = 1024

_ABOUT_THE_INPUT = re.compile(r"\b(sizes?|shapes?|dimensions?)\b|out of range", re.IGNORECASE)
_TRUNCATION = ("truncate", "truncation")
# huggingface_hub's InferenceClient, which reads two tasks' answers in other forms than the pipelines give.
_HUB_CLIENT = re.compile(r"\bhf_hub/[1-9]")
_NOT_NUMBERS = "The model's output holds NaN or infinity."


@dataclass(frozen=True)
class Call:
    inputs: Any
    parameters: dict[str, Any]
    request: Request = field(default_factory=Request)
    is_read: bool = True
    """Whether the inputs have the task's own form, and not one that a class has given them."""


class Pipeline(Task):
    """An input is a `Call`. Without a class, the entry's `options` are the default parameters."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._task = PIPELINE_TASKS[spec.task]
        self._defaults = {} if spec.class_ else valid_parameters(spec.task, spec.options)
        self._sample_file = sample_file(spec)

    def adapt_to(self, module: Any) -> None:
        if not _is_pipeline(module):
            return
        module.model.register_forward_hook(_refuse_nan)
        positions = positions_of(module.model)
        if self.spec.max_length and positions and self.spec.max_length > positions:
            message = f"`max_length` is {self.spec.max_length}, but the model has {positions} positions."
            where = self.spec.where("max_length")
            raise LoadError(Failure(Kind.CONFIG_INVALID, message, hint="Lower it.", where=where))

    def preprocess(self, request: Request) -> Call:
        inputs, given = self._read(request)
        given.pop("model", None)  # Hugging Face's client puts the URL here, and also `word_boxes`.
        if "word_boxes" in given and isinstance(inputs, Mapping) and "word_boxes" not in inputs:
            inputs = {**inputs, "word_boxes": given.pop("word_boxes")}
        try:
            parameters = self._defaults | valid_parameters(self.spec.task, given)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        if "candidate_labels" in self._task.parameters:
            if "candidate_labels" not in parameters:
                raise BadRequest('This task needs "parameters": {"candidate_labels": [...]}.')
            if isinstance(inputs, list) and len(inputs) * len(parameters["candidate_labels"]) > MAX_PAIRS:
                raise BadRequest(f"A request holds at most {MAX_PAIRS:,} pairs of an input and a label.")
        return Call(read_inputs(self._task.inputs, inputs, request), parameters, request)

    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        """One request at a time, since padding changes many pipelines' answers."""
        return [self._run(module, one if isinstance(one, Call) else self._call_of(one)) for one in inputs]

    def postprocess(self, output: Any) -> Any:
        return with_each(output, _plain)

    def answer(self, result: Any, request: Request) -> Answer:
        is_hub_client = _HUB_CLIENT.search(request.headers.get("user-agent", ""))
        wants_sound = is_hub_client or request.headers.get("accept", "").startswith("audio/")
        match result:
            case {"sequence": _, "labels": labels, "scores": scores} if is_hub_client:
                answer = encode(
                    [{"label": one, "score": score} for one, score in zip(labels, scores, strict=True)]
                )
            case {"audio": samples, "sampling_rate": int(rate)} if wants_sound:
                answer = Answer(_as_wav(samples, rate), "audio/wav")
            case _:
                answer = encode(result)
        return noting_a_cut(answer, request)

    def warm_up(self, model: Model) -> bool:
        if self._sample_file:
            return super().warm_up(model)
        if not has_default_step(model, "load") and not hasattr(model.module, "task"):
            return False  # The class has loaded something other than a pipeline.
        sample = self._sample(model.module)
        if self._task.inputs == "chat":  # Each family marks an image in a prompt in its own way.
            return probe_passes(lambda: self._run(model.module, sample) is not None)
        run_sample(self.spec, lambda: self._run(model.module, sample))
        return True

    def _read(self, request: Request) -> tuple[Any, dict[Any, Any]]:
        """The request's inputs, not yet decoded, and its parameters."""
        lenient, kind = is_read_by_class(self, request), self._task.inputs
        names = ["inputs", *([kind] if kind in ("text", "image", "audio", "video") else [])]
        parameters: Any = {}
        if len(request.files) > 1 or request.files.keys() & names:
            fields = known_fields(
                request.files, [*names, *BODY_FIELDS, "file", "parameters"], lenient=lenient
            )
            parameters = Request(fields["parameters"]).json() if fields.get("parameters") else {}
            request = Request(one_of(fields, *names, *BODY_FIELDS, "file") or b"")
        if kind == "text":
            data = text_or_json(request)
        else:
            is_json = starts_like_json(require_body(request)) or request.charset.startswith("utf-16")
            data = request.json() if is_json else request.body
        if not isinstance(data, Mapping) or data.keys().isdisjoint(names):
            return data, _as_parameters(parameters)
        misplaced = [name for name in self._task.parameters if name in data and name not in _TRUNCATION]
        if misplaced and not lenient:
            raise BadRequest(f"`{misplaced[0]}` belongs in `parameters`.")
        fields = known_fields(data, [*names, "parameters", *_TRUNCATION], lenient=lenient)
        parameters = _as_parameters(one_of({"a form": parameters, **fields}, "parameters", "a form"))
        for name in fields.keys() & _TRUNCATION:
            if parameters.setdefault(name, fields[name]) != fields[name]:
                raise BadRequest(f"`{name}` has one value in `parameters`, and another beside it.")
        return one_of(fields, *names), parameters

    def _call_of(self, inputs: Any) -> Call:
        """Wraps what a class's own `preprocess` returned. A string is never opened as a path or a URL."""
        each = inputs if isinstance(inputs, list) and self._task.inputs == "text" else [inputs]
        if all(isinstance(one, str | bytes) for one in each):
            return Call(read_inputs(self._task.inputs, inputs, Request()), {})
        return Call(inputs, {}, is_read=False)

    def _run(self, pipeline: Any, call: Call) -> Any:
        if call.parameters.get("generate_kwargs") and not pipeline.model.can_generate():
            raise BadRequest("This model does not generate, so it takes no `generate_kwargs`.")
        # All three are copied, since pipelines change what they are given, and fitting changes the pipeline.
        inputs, parameters = (with_each(one, lambda same: same) for one in (call.inputs, call.parameters))
        may_cut = parameters.pop("truncation", bool(self.spec.max_length))
        run = Run(copy(pipeline), inputs, parameters, self.spec.max_length, may_cut)
        try:
            result = (
                run_fitted(self.spec.task, run)
                if call.is_read and _is_pipeline(pipeline)
                else run_as_given(run)
            )
        except Exception as error:
            if not _is_refusal(error):
                raise
            raise BadRequest(f"The pipeline refused this request. It said: {summary(error)[:500]}") from error
        _check_numbers(result, call.request)
        call.request.was_cut |= run.was_cut
        return result

    def _sample(self, pipeline: Any) -> Call:
        noise = np.random.default_rng(0)
        pixels = noise.integers(256, size=(64, 64, 3), dtype=np.uint8)
        image, text = Image.fromarray(pixels), "This warms the model up."
        parts = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        frames = getattr(pipeline.model.config, "num_frames", 1)
        samples = {
            "text": f"{text} {pipeline.tokenizer.mask_token}" if self.spec.task == "fill-mask" else text,
            "image": image,
            "audio": Sound(noise.normal(0, 0.01, 16_000).astype(np.float32), 16_000),
            "video": np.stack([pixels] * (frames if self._task.inputs == "video" else 1)),
            "image pair": [image, image],
            "document": {"image": image, "question": text, "word_boxes": [("up", [0, 0, 9, 9])]},
            "table": {"table": {"model": ["up"]}, "query": text},
            "questions": {
                "state": text,
                "questions": {"warm": {"type": "noul", "instructions": "Is it warm?"}},
            },
            "chat": [{"role": "user", "content": parts}]
            if getattr(pipeline.processor, "chat_template", None)
            else {"images": image, "text": getattr(pipeline.processor, "image_token", "")},
        }
        quick = {"candidate_labels": ["warm"], "points_per_crop": 2}
        parameters: dict[str, Any] = self._defaults | {
            name: quick[name] for name in quick.keys() & self._task.parameters
        }
        if "generate_kwargs" in self._task.parameters and pipeline.model.can_generate():
            parameters.pop("max_new_tokens", None)
            short = {"min_new_tokens": 1, "max_new_tokens": 8}
            parameters["generate_kwargs"] = parameters.get("generate_kwargs", {}) | short
        return Call(samples[self._task.inputs], parameters)


def _is_refusal(error: Exception) -> bool:
    """Whether a pipeline that has passed its warm-up raised this because of its input."""
    if isinstance(error, RuntimeError):
        return bool(_ABOUT_THE_INPUT.search(str(error))) and "memory" not in str(error)
    return isinstance(error, ValueError | LookupError) or type(error).__name__ == "PipelineException"


def _is_pipeline(module: Any) -> bool:
    """A class may have loaded something else that is called like one."""
    return hasattr(module, "task") and isinstance(getattr(module, "model", None), torch.nn.Module)


def _as_parameters(given: Any) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        raise BadRequest("`parameters` is a JSON object.")
    return dict(given)


def _refuse_nan(model: Any, inputs: Any, output: Any) -> None:
    """A pipeline would turn NaN into the first label, or into finding nothing. Minus infinity is a mask."""
    for one in output.values() if isinstance(output, Mapping) else [output]:
        is_floats = isinstance(one, torch.Tensor) and one.is_floating_point() and one.numel()
        if is_floats and not one.max() < torch.inf:
            raise FloatingPointError(_NOT_NUMBERS)


def _check_numbers(result: Any, request: Request) -> None:
    values: list[Any] = []
    with_each(result, values.append)
    arrays = [one for one in values if isinstance(one, list | np.ndarray | torch.Tensor)]
    count = sum(len(one) if isinstance(one, list) else prod(one.shape) for one in arrays)
    refuse_over(count, MAX_ANSWER_VALUES, "numbers in its answer")
    check_share(request, count, MAX_ANSWER_VALUES, "numbers in its answer")
    if not all(isfinite(one) for one in values if isinstance(one, float | np.floating)):
        raise FloatingPointError(_NOT_NUMBERS)


def _as_wav(samples: Any, rate: int) -> bytes:
    channels = np.atleast_2d(np.asarray(samples, np.float32))
    file = BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((len(channels), 2, rate, 0, "NONE", ""))
        sound.writeframes((channels.T.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return file.getvalue()


def _plain(value: Any) -> Any:
    """An image becomes a PNG in base64, and an array or a NumPy number becomes Python's own."""
    if isinstance(value, Image.Image):
        file = BytesIO()
        value.save(file, "PNG")
        return b64encode(file.getvalue()).decode()
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
