"""A classifier's outputs as scores, whether it gives logits or ends in a softmax or a sigmoid."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loadbay.config import ModelSpec
from loadbay.model import BadRequest
from loadbay.models.backends.declared import DeclaredModule
from loadbay.models.backends.processing import Processing

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(0),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "none": lambda logits: logits,
}
# How far from 1 a softmax may add up, by the narrowest type that holds its values.
_SUM_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_SIGMOIDS = {"sigmoid", "expit", "special_expit"}
_KEEP_VALUES = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice", "t", "transpose", "permute"),
    *("to", "type_as", "cpu", "contiguous", "clone", "detach", "dequantize", "dropout", "clamp"),
    *("mean", "stack", "cat", "unchecked_cast"),
}


class Activation:
    """Turns a classifier's outputs into scores, unless they are scores already.

    That is settled once, by the first output, since any later logits might add up to 1 by chance.
    """

    def __init__(self, spec: ModelSpec, processing: Processing) -> None:
        settings = processing.settings
        self._declared = settings.activation
        self._gives_logits = bool(
            spec.activation or processing.is_built_from_settings or settings.sentence.score_tokens
        )
        self._first: torch.Tensor | None = None
        self._last_layer: str | None = None

    def __call__(self, values: torch.Tensor, asked: str | None = None) -> torch.Tensor:
        """`asked` is the request's choice."""
        if self.are_scores(values):
            if asked not in (None, self._last_layer):
                raise BadRequest(f"This model ends in a {self._last_layer}, so it can give no other scores.")
            return values
        # The softmax of one logit is always 1.
        default = "softmax" if len(values) > 1 else "sigmoid"
        scores = _ACTIVATIONS[asked or self._declared or default](values)
        require_finite(scores, "scores")
        return scores

    def are_scores(self, values: torch.Tensor) -> bool:
        if not values.isfinite().all():  # A model may rule a class out with minus infinity.
            require_finite(values.max(), "logits")
        if self._gives_logits:
            return False
        if self._first is None:
            self._first, self._last_layer = values.clone(), "softmax" if _add_up_to_one(values) else None
        if self._last_layer and not _may_be_scores(values):
            self._last_layer = None
        return self._last_layer is not None

    def look_for_sigmoid(self, module: Any, warm_up_again: Callable[[], object]) -> None:
        """Find out whether the module ends in a sigmoid. Small logits lie between 0 and 1 too."""
        first = self._first
        if self._gives_logits or self._last_layer or (first is not None and not _may_be_scores(first)):
            return
        if _graph_ends_in_sigmoid(module) or (
            first is not None and _is_made_by_sigmoid(first, warm_up_again)
        ):
            self._first, self._last_layer = torch.empty(0), "sigmoid"


def require_finite(values: torch.Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise FloatingPointError(
            f"The model's {what} hold NaN or infinity. Its weights may be damaged, or overflow in 16 bits."
        )


def _may_be_scores(values: torch.Tensor) -> bool:
    return not ((values < 0) | (values > 1)).any()


def _add_up_to_one(values: torch.Tensor) -> bool:
    tolerance = next(most for one, most in _SUM_TOLERANCES.items() if values.to(one).float().equal(values))
    return len(values) > 1 and abs(float(values.sum()) - 1) < tolerance


def _graph_ends_in_sigmoid(module: Any) -> bool:
    if isinstance(module, DeclaredModule):
        output = "logits" if "logits" in module.output_names else module.output_names[0]
        return output in module.sigmoid_outputs
    graph = getattr(getattr(module, "forward", None), "inlined_graph", None)
    return graph is not None and not _SIGMOIDS.isdisjoint(_last_operators(list(graph.outputs())))


def _is_made_by_sigmoid(values: torch.Tensor, run: Callable[[], object]) -> bool:
    """For what runs in Python: whether `run` gets these values from a sigmoid."""
    with _SigmoidWatch(values) as watch:
        run()
    return bool(watch.has_seen)


def _last_operators(pending: list[Any]) -> Iterator[str]:
    seen = set()
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        name = node.kind().partition("::")[2].removesuffix("_")
        if name == "If":
            pending += [list(block.outputs())[value.offset()] for block in node.blocks()]
        elif name == "DictConstruct":  # The task reads `logits`, or else the first tensor.
            keys, values = [one.toIValue() for one in list(node.inputs())[::2]], list(node.inputs())[1::2]
            if keys and None not in keys:
                pending.append(values[keys.index("logits") if "logits" in keys else 0])
        elif name in ("TupleConstruct", "ListConstruct"):
            pending += [one for one in node.inputs() if "Tensor" in one.type().annotation_str][:1]
        elif name in _KEEP_VALUES:
            pending.append(node.inputsAt(0))
        else:
            yield name


class _SigmoidWatch(TorchFunctionMode):
    def __init__(self, wanted: torch.Tensor) -> None:
        super().__init__()
        self._wanted, self.has_seen = wanted, False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].removesuffix("_")
        if name in _SIGMOIDS and result.numel() == len(self._wanted):
            self.has_seen |= torch.allclose(result.float().cpu().reshape(-1), self._wanted)
        return result
