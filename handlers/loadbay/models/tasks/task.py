"""The base class of the tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loadbay.answer import Answer, encode
from loadbay.models.backends.registry import backend_for

if TYPE_CHECKING:
    import torch

    from loadbay.config import ModelSpec
    from loadbay.failures import Failure
    from loadbay.model import Model, Request


Signature = dict[str, list[dict[str, Any]]]
"""A model's `inputs` and `outputs`, each with a `name`, a `datatype` and a `shape`, as in /v2."""


def bytes_signature(input_name: str = "data") -> Signature:
    """Each element of the input is one request, and each element of the output is its answer."""
    return {
        "inputs": [{"name": input_name, "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": "output", "datatype": "BYTES", "shape": [-1]}],
    }


class Joined(NamedTuple):
    """The rows of several requests, in order."""

    rows: torch.Tensor
    counts: list[int]
    """How many of them each request has."""


class Task(ABC):
    """One model's default steps. The constructor reads the task's files, and may raise `LoadError`."""

    generates = False
    """Whether answers are generated token by token, without calling the steps of a user's class."""
    calls_forward = False
    """Whether `inference` calls the module on tensors, so that its signature matters."""
    has_own_preprocess = False
    """Whether the model's class overrides that step."""
    may_run_again = True
    """Whether the requests of a batch that fails are each tried alone."""
    input_names: tuple[str, ...] = ()
    """The fields of a request that may hold its input, beside `data`."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.processing = backend_for(spec).processing(spec)

    def obstacle(self, module: Any) -> str | None:
        """Why the parameters of this module's `forward` fit no request."""
        return None

    def adapt_to(self, module: Any) -> None:  # noqa: B027 (most tasks have nothing to adapt)
        """Called once, after the load and before the warm-up."""

    def warnings(self) -> list[Failure]:
        """What the user should know of this model, once it has warmed up."""
        return []

    def signature(self) -> Signature:
        """What the model takes and gives, once it has warmed up."""
        # A `text` is taken as it is, where `data` that looks like JSON is parsed.
        return bytes_signature(
            "text" if "text" in self.input_names and not self.has_own_preprocess else "data"
        )

    @abstractmethod
    def preprocess(self, request: Request) -> Any:
        """One request as one input, or `BadRequest`."""

    @abstractmethod
    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        """One output for each input, from as few calls of `module` as is valid."""

    def postprocess(self, output: Any) -> Any:
        """One output as the result that a pipeline's `predict` sees."""
        return output

    def warm_up(self, model: Model) -> bool:
        """Run the model on a sample: by default, the file that `warmup` names. False if there is none."""
        from loadbay.models.tasks.warmup import run_sample, sample_file  # It imports torch.

        if sample := sample_file(self.spec):
            run_sample(self.spec, lambda: model.predict([sample]))
        return sample is not None

    def answer(self, result: Any, request: Request) -> Answer:
        """One result as the client gets it."""
        return encode(result)

    def join(self, requests: Sequence[Request]) -> Joined | None:
        """The requests as one input, where that is quicker than `preprocess` and gives the same answers."""
        return None

    def answer_joined(self, module: Any, joined: Joined) -> list[Answer] | None:
        """An answer for each request, or None if each must run alone."""
        return None
