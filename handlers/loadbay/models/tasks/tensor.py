"""The `tensor` task: tensors in, tensors out."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain
from math import prod
from typing import Any

import numpy as np
import torch

from loadbay.answer import Answer, encode
from loadbay.config import ModelSpec, TensorSample
from loadbay.failures import listed
from loadbay.model import BadRequest, Model, Request
from loadbay.models.backends.declared import DeclaredModule
from loadbay.models.backends.weights import float_types
from loadbay.models.tasks.fields import fields_beside, is_read_by_class, known_fields
from loadbay.models.tasks.formats import WireFormat, format_of, nested, oip
from loadbay.models.tasks.formats.output_names import named_outputs
from loadbay.models.tasks.forward import call, in_order, refuse_meta
from loadbay.models.tasks.precision import Precision
from loadbay.models.tasks.signature import parameters, takes_one_dict, unfilled
from loadbay.models.tasks.task import Joined, Signature, Task, bytes_signature
from loadbay.models.tasks.trees import describe, leaves, map_tensors, tensors_in
from loadbay.models.tasks.warmup import has_default_step, probe_passes, run_sample, sample_file

_MOST_PROBE_VALUES = 1 << 26


class TensorTask(Task):
    calls_forward = True

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._sample_file = sample_file(spec)
        # Shapes and types only: meta tensors take no memory.
        self._sample = _meta_sample(spec.warmup)
        self._is_declared = False
        self._warmed_with: str | None = None
        self._names: list[str] = []
        self._lone_output: str | None = None
        self._precision = Precision()
        self._is_double = False
        self._signature: Signature = {"inputs": [], "outputs": []}

    def obstacle(self, module: Any) -> str | None:
        if self.has_own_preprocess or takes_one_dict(module):
            return None
        return unfilled(module, "tensors, or one dict of them")

    def adapt_to(self, module: Any) -> None:
        self._precision = Precision(module)
        self._is_double = float_types(module) == [torch.float64]

    def signature(self) -> Signature:
        return bytes_signature() if self.has_own_preprocess else self._signature

    def preprocess(self, request: Request) -> Any:
        if len(request.files) > 1 and request.body and not is_read_by_class(self, request):
            known_fields(fields_beside(request, request.body), [])
        wire = format_of(request)
        sample = self._sample
        like = self._sample_for_json() if wire is nested else sample
        if wire is nested and isinstance(sample, tuple) and isinstance(request.json(), Mapping):
            given = nested.read(Request(in_order(nested.named_inputs(request.json()), self._names)), like)
        else:
            given = self._match_sample(wire.read(request, like))
        arrays = _arrays_in(given)
        if not arrays or not all(prod(array.shape) for array in arrays):
            raise BadRequest("The request holds no values, or an empty tensor.")
        if sample is not None and _types(given) not in (_types(sample), _types(like)):
            known = "the model takes types as in" if self._is_declared else "warm-up used"
            raise BadRequest(f"The request has {describe(given)}, but {known} {describe(sample)}.")
        return map_tensors(self._to_device, given)

    def inference(self, module: Any, inputs: list[Any]) -> list[Any]:
        if len(inputs) == 1:
            return [self._call(module, inputs[0])]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, given in enumerate(inputs):
            groups[self._batch_key(given) or index].append(index)
        outputs: dict[int, Any] = {}
        for group in groups.values():
            members = [inputs[index] for index in group]
            batched = self._call_batched(module, members) if len(group) > 1 else None
            # Copies, since a module may write to its input, and a batch that fails is run again.
            results = batched or [self._call(module, map_tensors(torch.clone, one)) for one in members]
            outputs.update(zip(group, results, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def postprocess(self, output: Any) -> Any:
        if all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors_in(output)):
            return output
        refuse_meta(output)
        return map_tensors(lambda tensor: tensor.detach().cpu(), output)

    def answer(self, result: Any, request: Request) -> Answer:
        wire = _format_or_json(request) if self._is_declared or tensors_in(result) else nested
        if wire is oip and self._is_declared:
            result = _with_text_arrays(result)
        if not _is_tensors_and_numbers(result, with_texts=wire is oip and self._is_declared):
            return encode(result)
        if self._lone_output and wire is not nested and isinstance(result, torch.Tensor | np.ndarray):
            result = {self._lone_output: result}
        return wire.write(self.postprocess(result), request, self.spec.name)

    def join(self, requests: Sequence[Request]) -> Joined | None:
        """Joins the requests of a model with one input, if all are nested lists with rows of one shape."""
        sample = self._sample_for_json()
        if not self.spec.batch or isinstance(sample, tuple | dict | np.ndarray):
            return None
        with suppress(BadRequest):
            lists = [one.json() for one in requests if not one.files and format_of(one) is nested]
            if len(lists) == len(requests) and all(isinstance(one, list) and one for one in lists):
                dtype = None if sample is None else sample.dtype
                rows = nested.to_tensor(list(chain.from_iterable(lists)), dtype)
                if rows.numel() and self._has_batch_dimension([rows.dim()]):
                    return Joined(rows, list(map(len, lists)))
        return None

    def answer_joined(self, module: Any, joined: Joined) -> list[Answer] | None:
        output = self._call_on_rows(module, joined.rows, len(joined.rows))
        if output is None:
            return None
        if isinstance(output, torch.Tensor) and output.numel():
            return nested.write_rows(self.postprocess(output), joined.counts)
        parts = _split(self.postprocess(output), joined.counts)
        return [encode(map_tensors(nested.to_json, part)) for part in parts]

    @torch.inference_mode()
    def warm_up(self, model: Model) -> bool:
        if isinstance(model.module, DeclaredModule) and has_default_step(model, "inference"):
            self._adopt(model, model.module)
        if isinstance(self._sample, tuple) and callable(model.module):
            self._names = [one.name for one in parameters(model.module)]
        if self._sample_file:
            run_sample(self.spec, partial(self._predict_sample, model, self._sample_file))
            if has_default_step(model, "preprocess"):
                given = self.preprocess(self._sample_file)
                self._warmed_with = describe(given)
                self._note_inputs(model.module, self._sample if self._is_declared else given)
            return True
        if self._sample is None:
            return False
        if not self.has_own_preprocess:
            self._note_inputs(model.module, self._sample)
        if self._is_declared:
            return self._probe(model)
        sample = map_tensors(_ones_like, self._sample)
        if has_default_step(model, "preprocess"):
            run_sample(self.spec, partial(self._predict_sample, model, Request(sample)))
        elif callable(model.module):
            run_sample(self.spec, partial(self._call, model.module, sample))
        else:
            return False
        self._warmed_with = describe(sample)
        return True

    def _adopt(self, model: Model, module: DeclaredModule) -> None:
        """Take from the module what the config does not say: its inputs' types, and its output's name."""
        if self._sample is None and module.inputs:
            declared = tuple(map(_sample_of, module.inputs.values()))
            self._sample, self._is_declared = declared if len(declared) > 1 else declared[0], True
        if len(module.output_names) == 1 and has_default_step(model, "postprocess"):
            self._lone_output = module.output_names[0]

    def _probe(self, model: Model) -> bool:
        """The sample's sizes and values are guesses, so a refusal only leaves the model unverified."""
        if sum(tensor.numel() for tensor in tensors_in(self._sample)) > _MOST_PROBE_VALUES:
            return False

        def probe() -> Any:
            output = self._call(model.module, map_tensors(_ones_like, self._sample))
            if has_default_step(model, "postprocess"):
                self._note_outputs(output)
            return output

        return probe_passes(probe)

    def _predict_sample(self, model: Model, request: Request) -> list[Any]:
        results = model.predict([request])
        self._note_outputs(results[0])
        return results

    def _note_inputs(self, module: Any, sample: Any) -> None:
        if not isinstance(sample, Mapping):
            arrays = sample if isinstance(sample, tuple) else (sample,)
            names = [one.name for one in parameters(module)] if callable(module) else []
            if len(names) < len(arrays):
                names = [f"input_{place}" for place in range(len(arrays))]
            sample = dict(zip(names, arrays, strict=False))
        self._note("inputs", sample)

    def _note_outputs(self, result: Any) -> None:
        result = _with_text_arrays(result) if self._is_declared else result
        if not _is_tensors_and_numbers(result, with_texts=self._is_declared):
            self._signature["outputs"] = bytes_signature()["outputs"]
            return
        if self._lone_output and isinstance(result, torch.Tensor | np.ndarray):
            result = {self._lone_output: result}
        with suppress(ValueError, RuntimeError):  # The protocol cannot carry these, but other formats may.
            self._note("outputs", named_outputs(result))

    def _note(self, side: str, arrays: Mapping[str, Any]) -> None:
        """A sample cannot show which sizes may vary. Its first is taken for the batch's, if that is 1."""
        found = oip.described(arrays, ones_vary=self._is_declared)
        for one in found:
            if one["shape"][:1] == [1]:
                one["shape"][0] = -1
        self._signature[side] = found

    def _sample_for_json(self) -> Any:
        """JSON's numbers are doubles, so a module of doubles gets them as they are."""
        if not self._is_double:
            return self._sample
        sample = torch.empty(0, dtype=torch.float32, device="meta") if self._sample is None else self._sample
        return map_tensors(lambda one: one.double() if one.dtype is torch.float32 else one, sample)

    def _match_sample(self, given: Any) -> Any:
        """The inputs in the form of the warm-up sample. A lone input needs no name."""
        sample = self._sample
        if isinstance(sample, dict):
            if isinstance(given, torch.Tensor) and len(sample) == 1:
                return dict.fromkeys(sample, given)
            if not isinstance(given, dict) or given.keys() != sample.keys():
                raise BadRequest(f"The model's inputs are named {listed(sample)}, not {describe(given)}.")
            return {name: given[name] for name in sample}
        if isinstance(given, dict) and len(given) == 1:
            return next(iter(given.values()))
        return (
            in_order(given, self._names) if isinstance(given, dict) and isinstance(sample, tuple) else given
        )

    def _call(self, module: Any, given: Any) -> Any:
        run = partial(call, module, warmed_with=self._warmed_with)
        return self._precision.call(run, map_tensors(self._to_device, given))

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _batch_key(self, given: Any) -> Hashable:
        """Inputs with equal keys can be batched. None for an input that must run alone."""
        parts = list(leaves(given)) if self.spec.batch else []
        if not all(isinstance(leaf, torch.Tensor) and leaf.dim() for _, leaf in parts):
            return None
        if len({len(leaf) for _, leaf in parts}) != 1:
            return None
        if not self._has_batch_dimension([leaf.dim() for _, leaf in parts]):
            return None
        return tuple((path, leaf.dtype, leaf.shape[1:]) for path, leaf in parts)

    def _has_batch_dimension(self, dims: list[int]) -> bool:
        """Inputs without a batch dimension must not be joined, which would concatenate their features."""
        return max(dims) > 1 if self._sample is None else dims == [t.dim() for t in tensors_in(self._sample)]

    def _call_batched(self, module: Any, inputs: list[Any]) -> list[Any] | None:
        """Run the inputs as one batch and split its output, if it can be split."""
        counts = [len(tensors_in(given)[0]) for given in inputs]
        rows = map_tensors(lambda *parts: torch.cat(parts), *inputs)
        output = self._call_on_rows(module, rows, sum(counts))
        return None if output is None else _split(output, counts)

    def _call_on_rows(self, module: Any, rows: Any, count: int) -> Any:
        """The module's output. None unless it has a row for each of the `count` that it was given."""
        with suppress(BadRequest):
            output = self._call(module, rows)
            if all(isinstance(one, torch.Tensor) and one.shape[:1] == (count,) for _, one in leaves(output)):
                return output
        return None


def _split(output: Any, counts: list[int]) -> list[Any]:
    return [
        map_tensors(partial(torch.narrow, dim=0, start=end - count, length=count), output)
        for end, count in zip(accumulate(counts), counts, strict=True)
    ]


def _meta_sample(warmup: Any) -> Any:
    if isinstance(warmup, TensorSample):
        return torch.empty(warmup.shape, dtype=getattr(torch, warmup.dtype), device="meta")
    if isinstance(warmup, list):
        return tuple(map(_meta_sample, warmup)) if len(warmup) > 1 else _meta_sample(warmup[0])
    return {name: _meta_sample(one) for name, one in warmup.items()} if isinstance(warmup, dict) else None


def _sample_of(declared: Any) -> Any:
    """Texts are NumPy arrays of objects, in a sample as in a request."""
    return np.full(tuple(declared.shape), "a", object) if declared.dtype == "string" else declared


def _ones_like(declared: torch.Tensor) -> torch.Tensor:
    """Ones, which are valid as ids, masks and divisors alike."""
    return torch.ones(declared.shape, dtype=declared.dtype, device="cpu")


def _format_or_json(request: Request) -> WireFormat:
    try:
        return format_of(request)
    except BadRequest:  # a class's own `preprocess` may accept any format
        return nested


def _with_text_arrays(result: Any) -> Any:
    """A module gives each output of texts as nested lists."""
    if isinstance(result, Mapping):
        return {name: _with_text_arrays(output) for name, output in result.items()}
    with suppress(BadRequest):
        return nested.to_strings(result) if isinstance(result, list) else result
    return result


def _is_tensors_and_numbers(tree: Any, *, with_texts: bool) -> bool:
    if isinstance(tree, torch.Tensor):
        return True
    arrays = (torch.Tensor, np.ndarray) if with_texts else (torch.Tensor,)
    values = [leaf for _, leaf in leaves(tree) if leaf is not None]
    has_arrays = any(isinstance(leaf, arrays) for leaf in values)
    return has_arrays and all(isinstance(leaf, (*arrays, int, float)) for leaf in values)


def _arrays_in(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor | np.ndarray)]


def _types(tree: Any) -> list[torch.dtype | None]:
    """The type of each tensor, and None for each array of texts."""
    return [array.dtype if isinstance(array, torch.Tensor) else None for array in _arrays_in(tree)]
