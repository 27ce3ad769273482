"""A classifier's logits as labels with scores."""

from collections.abc import Mapping
from typing import Any

import torch

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.files.formats.labels import read_labels
from loadbay.models.backends.processing import Processing
from loadbay.models.backends.settings import are_unnamed
from loadbay.models.backends.settings.folders import other_entries
from loadbay.models.tasks.activations import Activation
from loadbay.models.tasks.forward import refuse_meta
from loadbay.models.tasks.trees import describe, tensors_in

_DEFAULT_LABELS = "index_to_name.json"


class TopClasses:
    def __init__(self, spec: ModelSpec, processing: Processing) -> None:
        self._spec, self.activation = spec, Activation(spec, processing)
        self._why_unlabelled: str | None = None
        self._source = "`labels`"
        saved = processing.settings.labels
        if isinstance(spec.labels, str):
            self._labels = read_labels(spec.folder / spec.labels, spec.where("labels"))
        elif spec.labels is not None:
            self._labels = spec.labels
        elif saved and (processing.is_built_from_settings or not are_unnamed(saved)):
            self._labels, self._source = saved, "config.json"
        else:
            self._labels, self._source = self._default_labels(), _DEFAULT_LABELS
            if saved and not self._labels and not self._why_unlabelled:
                self._labels, self._source = saved, "config.json"

    def __call__(
        self, output: Any, top_k: int | None = None, function_to_apply: str | None = None
    ) -> list[dict[str, Any]]:
        """The best classes of one input. A request may choose how many, and their activation."""
        refuse_meta(output)
        values = torch.as_tensor(output, dtype=torch.float32, device="cpu").detach().reshape(-1)
        labelled = len(values) == len(self._labels)
        if not labelled:
            self._note_miscount(len(values))
        scores = self.activation(values, function_to_apply)
        best, indexes = scores.topk(min(top_k or self._spec.top_k, len(values)))
        return [
            {"label": self._labels[index] if labelled else str(index), "score": score}
            for score, index in zip(best.tolist(), indexes.tolist(), strict=True)
        ]

    def warnings(self) -> list[Failure]:
        if not self._why_unlabelled:
            return []
        message, spec = f"{self._why_unlabelled} It answers with class indexes.", self._spec
        hint = "Set `labels` to the model's own."
        return [Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=hint, where=spec.where())]

    def _default_labels(self) -> list[str]:
        """TorchServe's own label file. It may be meant for another model, so a bad one is no error."""
        path = self._spec.folder / _DEFAULT_LABELS
        if not path.exists():
            return []
        if any(map(_may_have_classes, other_entries(self._spec))):
            self._why_unlabelled = f"{_DEFAULT_LABELS} is not used, since it may be another model's."
            return []
        try:
            return read_labels(path)
        except LoadError as error:
            self._why_unlabelled = str(error)
            return []

    def _note_miscount(self, classes: int) -> None:
        counts = f"{self._source} has {len(self._labels)} labels, but the model scores {classes} classes."
        if self._source != _DEFAULT_LABELS:
            hint = "Give `labels` one for each of the model's outputs, in order."
            where = self._spec.where("labels")
            raise LoadError(Failure(Kind.CONFIG_INVALID, counts, stage="warmup", hint=hint, where=where))
        if self._labels:
            self._why_unlabelled = counts


def _may_have_classes(entry: Mapping[str, Any]) -> bool:
    """A classifier, or code that may read the label file itself."""
    is_code = entry.get("handler") or entry.get("class")
    return bool(is_code or "labels" in entry or "classification" in str(entry.get("task")).lower())


def main_output(output: Any, *names: str) -> torch.Tensor:
    """The tensor under the first of `names` that a dict has, or else the first tensor of the output."""
    if isinstance(output, Mapping):
        output = next((output[name] for name in names if name in output), output)
    tensors = tensors_in(output)
    if not tensors:
        raise TypeError(f"The task needs a tensor from the model, not a {type(output).__name__}.")
    return tensors[0]


def logit_rows(output: Any, count: int) -> list[torch.Tensor]:
    """One vector of logits for each of `count` inputs."""
    logits = main_output(output, "logits")
    if logits.shape[:1] != (count,) or sum(size > 1 for size in logits.shape[1:]) > 1:
        raise TypeError(f"A classifier returns [{count}, classes], but this one gave {describe(logits)}.")
    return list(logits.reshape(count, -1))
