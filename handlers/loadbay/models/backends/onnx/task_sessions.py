"""Sessions that take what the image and text tasks give, whatever the graph's types, names and batch size."""

from typing import Any

import torch

from loadbay.files.formats.onnx import Graph
from loadbay.models.backends.onnx.session import Session, meta_tensor
from loadbay.models.backends.onnx.task_fit import FLOATS, has_channels_last, text_fields


class _BatchSession(Session):
    """Takes any number of rows. Returns only floats, since a graph may put an index before its scores."""

    def __init__(self, session: Any, graph: Graph, device: torch.device, size: int) -> None:
        super().__init__(session, graph, device, size)
        self.output_names = [one.name for one in graph.outputs if one.type in FLOATS] or self.output_names
        self._dtypes = {one.name: meta_tensor(one).dtype for one in graph.inputs}
        self._batch_size = graph.inputs[0].size(0) if graph.inputs else None

    def _run(self, given: dict[str, Any]) -> list[Any]:
        run, size = super()._run, self._batch_size
        if given.keys() != self._dtypes.keys() or not all(map(torch.is_tensor, given.values())):
            return run(given)
        given = {name: tensor.to(self._dtypes[name]) for name, tensor in given.items()}
        if not size or (count := len(next(iter(given.values())))) == size:
            return run(given)
        # The last row is repeated to fill the last call.
        rows = torch.arange(-(-count // size) * size, device="cpu").clamp(max=count - 1)
        calls = [run({name: tensor[some] for name, tensor in given.items()}) for some in rows.split(size)]
        return [
            torch.cat(parts)[:count] if parts[0].dim() else parts[0] for parts in zip(*calls, strict=True)
        ]


class _ImageSession(_BatchSession):
    def _run(self, given: dict[str, Any]) -> list[Any]:
        for name, declared in self._declared.items():
            image = given.get(name)
            if not isinstance(image, torch.Tensor) or image.dim() != 4:
                continue
            if has_channels_last(declared) and image.shape[1] == declared.size(3):
                given[name] = image.permute(0, 2, 3, 1)
        return super()._run(given)


class _TextSession(_BatchSession):
    """Its inputs have the names of a tokenizer's fields. It makes `position_ids` itself."""

    def __init__(self, session: Any, graph: Graph, device: torch.device, size: int) -> None:
        super().__init__(session, graph, device, size)
        self._fields = text_fields(graph.inputs)
        self.inputs = {
            field: meta_tensor(one) for field, one in self._fields.items() if field != "position_ids"
        }

    def _run(self, given: dict[str, Any]) -> list[Any]:
        ids = given.get("input_ids")
        if "position_ids" in self._fields and isinstance(ids, torch.Tensor):
            given.setdefault("position_ids", torch.arange(ids.shape[-1], device="cpu").expand_as(ids))
        names = {field: one.name for field, one in self._fields.items()}
        return super()._run({names.get(field, field): value for field, value in given.items()})


def session_class(task: str) -> type[Session]:
    return {"image": _ImageSession, "text": _TextSession}.get(task.partition("-")[0], Session)
