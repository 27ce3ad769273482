"""Fits a sound to what the model hears at once."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import torch

from loadbay.model import BadRequest
from loadbay.models.tasks.fitting.run import Run, refuse_over, with_each
from loadbay.models.tasks.media_input import MAX_SECONDS, Sound

_MAX_WINDOWS = 360
_WINDOW_SECONDS = 30
# A model without a length of its own, such as wav2vec2, takes memory in proportion to the sound, or more.
_MOST_SECONDS_AT_ONCE = 60
_MOST_TRANSDUCER_SECONDS = 300
# The length and the step of a frame of the Audio Spectrogram Transformer, in samples.
_FRAME, _HOP = 400, 160
# Whisper's features go no further than this below their largest.
_WHISPER_RANGE = 2


def fit_transcription(run: Run) -> None:
    sound, pipeline, parameters = run.inputs, run.pipeline, run.parameters
    if not isinstance(sound, Sound):
        return
    if pipeline.type == "tdt":  # The pipeline does not join its windows, and would repeat words.
        if "chunk_length_s" in parameters:
            raise BadRequest("This model reads a sound at once, so it takes no `chunk_length_s`.")
        run.longest_sound = _MOST_TRANSDUCER_SECONDS
        return
    run.longest_sound, at_once = MAX_SECONDS, _seconds_at_once(pipeline.feature_extractor)
    if "stride_length_s" in parameters or (sound.seconds > at_once and pipeline.type != "seq2seq_whisper"):
        parameters.setdefault("chunk_length_s", min(_WINDOW_SECONDS, at_once))
    if window := parameters.get("chunk_length_s"):
        step = window - 2 * parameters.get("stride_length_s", window / 6)
        if window > at_once or step < window / 4:
            raise BadRequest(
                f"`chunk_length_s` may be at most {at_once:g}, and `stride_length_s` three eighths of it."
            )
        refuse_over(sound.seconds / step, _MAX_WINDOWS, "windows of `chunk_length_s`")
    elif sound.seconds > at_once:
        _read_long_form(run)


def _read_long_form(run: Run) -> None:
    """Use Whisper's long-form decoding, in which its timestamps say where the next window starts."""
    pipeline, parameters = run.pipeline, run.parameters

    def prepare(samples: Any) -> Iterator[dict[str, Any]]:
        features = whisper_features(pipeline.feature_extractor, samples).to(pipeline.dtype)
        mask = torch.ones_like(features[:, 0], dtype=torch.int32)
        yield {"is_last": True, "input_features": features, "attention_mask": mask}

    pipeline.preprocess = prepare
    if not parameters.get("return_timestamps") and not parameters.get("return_language"):
        run.finish = lambda result: {"text": result["text"]}
    parameters["return_timestamps"] = parameters.get("return_timestamps") or True


def whisper_features(extractor: Any, samples: Any) -> torch.Tensor:
    """The extractor's result, made a window at a time. All at once, half an hour takes over a gigabyte."""
    window, hop, parts = extractor.n_samples, extractor.hop_length, []
    margin = hop * ceil(extractor.n_fft / hop)
    settings = {"sampling_rate": extractor.sampling_rate, "truncation": False, "padding": "longest"}
    for start in range(0, len(samples), window):
        before = min(margin, start)
        part = extractor(samples[start - before : start + window + margin], return_tensors="pt", **settings)
        parts.append(part["input_features"][..., before // hop : (before + window) // hop])
    features = torch.cat(parts, -1)
    return features.clamp_(min=float(features.max()) - _WHISPER_RANGE)


def resample(run: Run) -> None:
    """Replace each sound with its samples at the model's rate."""

    def samples_of(sound: Any) -> Any:
        if not isinstance(sound, Sound):
            return sound
        pipeline = run.pipeline
        extractor = pipeline.feature_extractor or getattr(pipeline.processor, "feature_extractor", None)
        if extractor is None:
            raise BadRequest("This model takes no sound.")
        most = run.longest_sound or _seconds_at_once(extractor)
        if sound.seconds > most:
            lengths = f"The sound has {sound.seconds:.2f} seconds, and the model hears {most:g}."
            if run.longest_sound or sound is not run.inputs:
                raise BadRequest(lengths)
            run.cut(lengths)
            sound = Sound(sound.samples[: int(most * sound.rate)], sound.rate)
        return sound.at(extractor.sampling_rate)

    run.inputs = with_each(run.inputs, samples_of)


def _seconds_at_once(extractor: Any) -> float:
    """Past this, Whisper's and the AST's extractors drop the rest, and CLAP's picks a part at random."""
    samples = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    if type(extractor).__name__ == "ASTFeatureExtractor":
        samples = _FRAME + _HOP * extractor.max_length - 1
    return float(samples / extractor.sampling_rate if samples else _MOST_SECONDS_AT_ONCE)
