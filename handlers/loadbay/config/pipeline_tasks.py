"""The tasks that run through `transformers.pipeline`: what each takes as input, and its parameters.

A parameter that is not listed is refused. Pipelines drop some unknown ones silently, and others would let
a request name a file, a URL, a template or code to run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from loadbay.failures import did_you_mean, listed

Word = Annotated[str, Field(min_length=1, max_length=1000)]
Words = Annotated[list[Word], Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, le=4096)]
Few = Annotated[int, Field(ge=1, le=16)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(ge=0, le=600)]
# Pipelines call `str.format` on it, where other fields could ask for gigabytes of padding.
Template = Annotated[str, Field(max_length=1000, pattern=r"^[^{}]*\{\}[^{}]*$")]

GENERATION: Mapping[str, Any] = {
    "max_new_tokens": Count,
    "min_new_tokens": Count,
    "num_beams": Few,
    "no_repeat_ngram_size": Few,
    "top_k": Count,
    "top_p": Fraction,
    "do_sample": bool,
    **dict.fromkeys(["temperature", "repetition_penalty", "length_penalty"], float),
    **dict.fromkeys(["language", "task"], Word),
}
"""What `generate_kwargs` may hold."""

_MOST_BEAM_TOKENS = 8192
_OTHER_NAMES = {"truncate": "truncation", "generation_parameters": "generate_kwargs"}
_TRUNCATIONS = {"do_not_truncate": False, "drop_rows_to_fit": True, "only_first": True}

_CUTS = {"truncation": bool}
_MAX_LENGTH = ("max_length",)
_SOUND_PACKAGES = dict.fromkeys(["av", "soxr"], "loadbay[hf]")
_GENERATES = {"generate_kwargs": dict[str, Any]}
_CHAT = {"max_new_tokens": Count, "return_full_text": bool, "stop_sequence": Word, **_GENERATES}
SCORES = {"top_k": Count, "function_to_apply": Literal["softmax", "sigmoid", "none"]}
_ZERO_SHOT = {"candidate_labels": Words, "hypothesis_template": Template}


@dataclass(frozen=True)
class PipelineTask:
    inputs: str
    """The name of its reader in models/tasks/pipeline_inputs.py."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The type of each."""
    keys: tuple[str, ...] = ()
    requires: Mapping[str, str] = field(default_factory=dict)
    """These two are as in `TaskType`."""


PIPELINE_TASKS = {
    "token-classification": PipelineTask(
        "text",
        {
            "aggregation_strategy": Literal["none", "simple", "first", "average", "max"],
            "ignore_labels": list[Word],
            "stride": Annotated[int, Field(ge=0, le=256)],
            **_CUTS,
        },
        _MAX_LENGTH,
    ),
    "zero-shot-classification": PipelineTask(
        "text", {**_ZERO_SHOT, "multi_label": bool, **_CUTS}, _MAX_LENGTH
    ),
    "fill-mask": PipelineTask("text", {"top_k": Count, "targets": Words, **_CUTS}, _MAX_LENGTH),
    "feature-extraction": PipelineTask("text", _CUTS, _MAX_LENGTH),
    "text-to-audio": PipelineTask("text", _GENERATES | _CUTS, _MAX_LENGTH),
    "table-question-answering": PipelineTask(
        "table",
        {"sequential": bool, "padding": Literal["do_not_pad", "longest", "max_length"], **_CUTS},
        _MAX_LENGTH,
        {"pandas": "pandas"},
    ),
    "decision": PipelineTask("questions"),
    "object-detection": PipelineTask("image", {"threshold": Fraction}),
    "zero-shot-object-detection": PipelineTask(
        "image", {"candidate_labels": Words, "threshold": Fraction, "top_k": Count}
    ),
    "zero-shot-image-classification": PipelineTask("image", _ZERO_SHOT),
    "image-feature-extraction": PipelineTask("image", {"pool": bool}),
    "image-segmentation": PipelineTask(
        "image",
        {
            "subtask": Literal["instance", "panoptic", "semantic"],
            **dict.fromkeys(["threshold", "mask_threshold", "overlap_mask_area_threshold"], Fraction),
        },
    ),
    "depth-estimation": PipelineTask("image"),
    "mask-generation": PipelineTask(
        "image",
        {
            "points_per_crop": Annotated[int, Field(ge=1, le=64)],
            "points_per_batch": Annotated[int, Field(ge=1, le=256)],
            "output_bboxes_mask": bool,
            **dict.fromkeys(["pred_iou_thresh", "stability_score_thresh", "crops_nms_thresh"], Fraction),
        },
    ),
    "keypoint-matching": PipelineTask("image pair", {"threshold": Fraction}),
    "document-question-answering": PipelineTask(
        "document",
        {
            "handle_impossible_answer": bool,
            "lang": Annotated[str, Field(pattern=r"^[a-z][a-z_+]{0,99}$")],
            **dict.fromkeys(["top_k", "max_answer_len", "max_seq_len", "doc_stride"], Count),
        },
    ),
    "image-text-to-text": PipelineTask("chat", _CHAT),
    "any-to-any": PipelineTask("chat", _CHAT, requires={"torchvision": "torchvision"}),
    "automatic-speech-recognition": PipelineTask(
        "audio",
        {
            "return_timestamps": bool | Literal["word", "char"],
            "return_language": bool,
            "chunk_length_s": Annotated[float, Field(ge=1, le=60)],
            "stride_length_s": Seconds,
            **_GENERATES,
        },
        ("folder_settings",),
        _SOUND_PACKAGES,
    ),
    "audio-classification": PipelineTask("audio", SCORES | _CUTS, requires=_SOUND_PACKAGES),
    "zero-shot-audio-classification": PipelineTask("audio", _ZERO_SHOT | _CUTS, requires=_SOUND_PACKAGES),
    "video-classification": PipelineTask("video", SCORES, requires={"av": "loadbay[hf]"}),
}


def valid_parameters(task: str, given: Mapping[Any, Any]) -> dict[str, Any]:
    """The parameters as the pipeline takes them, or a `ValueError` whose text is a sentence."""
    types = PIPELINE_TASKS[task].parameters
    # Hugging Face's client puts these beside the other parameters.
    loose = {
        name: GENERATION[name] for name in GENERATION if name not in types and "generate_kwargs" in types
    }
    valid = checked_parameters(given, {**types, **loose}, f"The task {task}")
    generation = checked_parameters(valid.pop("generate_kwargs", {}), GENERATION, "`generate_kwargs`")
    if twice := [name for name in GENERATION if name in generation and name in valid]:
        raise ValueError(f"`{twice[0]}` is given both in `generate_kwargs` and beside it.")
    generation |= {name: valid.pop(name) for name in loose if name in valid}
    if generation.get("num_beams", 1) * (valid | generation).get("max_new_tokens", 1) > _MOST_BEAM_TOKENS:
        raise ValueError(f"`num_beams` times `max_new_tokens` may be at most {_MOST_BEAM_TOKENS:,}.")
    return valid | {"generate_kwargs": generation} if generation else valid


def checked_parameters(given: Mapping[Any, Any], types: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The values as their types, without the nulls, or a `ValueError` whose text is a sentence."""
    valid = {}
    for sent, value in given.items():
        name = _OTHER_NAMES[sent] if _OTHER_NAMES.get(sent) in types else sent
        if name != sent and given.get(name) is not None and value not in (None, given[name]):
            raise ValueError(f"Send either `{name}` or `{sent}`, not both.")
        if name == "truncation" and isinstance(value, str):
            value = _TRUNCATIONS.get(value, value)
        if name not in types:
            advice = did_you_mean(str(name), types) or f" It takes {listed(types) if types else 'none'}."
            raise ValueError(f"{owner} has no parameter `{str(name)[:80]}`.{advice}")
        if isinstance(value, str) and name in ("candidate_labels", "targets"):
            value = [word.strip() for word in value.split(",") if word.strip()] or [value]
        try:
            if value is not None:
                valid[name] = _adapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"The parameter `{name}` is not valid: {error.errors()[0]['msg']}.") from None
    return valid


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
