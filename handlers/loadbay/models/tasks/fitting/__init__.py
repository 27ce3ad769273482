"""Fits a request to the model of a pipeline, which by itself would cut a long input or run out of memory.

An input is read whole, in windows where it is long. Otherwise it is cut only where that is allowed, and else
refused. Limits count the cost of the whole request.
"""

from collections.abc import Callable
from typing import Any

from loadbay.models.tasks.fitting import pixel_limits, sound_limits, token_limits
from loadbay.models.tasks.fitting.run import Run

_BY_TASK: dict[str, Callable[[Run], None]] = {
    "token-classification": token_limits.fit_tagging,
    "zero-shot-classification": token_limits.fit_zero_shot,
    "fill-mask": token_limits.fit_masks,
    "feature-extraction": token_limits.fit_features,
    "text-to-audio": token_limits.fit_speech,
    "table-question-answering": token_limits.fit_table,
    "document-question-answering": token_limits.fit_document,
    "decision": token_limits.fit_decision,
    "image-text-to-text": token_limits.fit_chat,
    "any-to-any": token_limits.fit_chat,
    "zero-shot-image-classification": token_limits.fit_labels,
    "zero-shot-audio-classification": token_limits.fit_labels,
    "zero-shot-object-detection": pixel_limits.fit_detection,
    "image-segmentation": pixel_limits.fit_segmentation,
    "depth-estimation": pixel_limits.fit_depth,
    "mask-generation": pixel_limits.fit_masks,
    "video-classification": pixel_limits.fit_video,
    "automatic-speech-recognition": sound_limits.fit_transcription,
}


def run_fitted(task: str, run: Run) -> Any:
    """The pipeline's answer."""
    if fit := _BY_TASK.get(task):
        fit(run)
    return run_as_given(run)


def run_as_given(run: Run) -> Any:
    """The answer without fitting, which is all that can be done if a class made the inputs or module."""
    sound_limits.resample(run)
    return run.finish(run.pipeline(run.inputs, **run.parameters))
