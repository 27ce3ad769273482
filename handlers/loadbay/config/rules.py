"""The rules that the schema cannot express: contradictions between keys, and references between models."""

import re
from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from loadbay.config.schema import MODEL_NAME, TASK_KEYS, TEXT_TASKS, ModelSpec
from loadbay.failures import Failure, Kind, did_you_mean, listed
from loadbay.models.backends.registry import backend_for


def contradictions(spec: ModelSpec, names: Collection[str]) -> Iterator[Failure]:
    """The problems of one well-typed entry, given the names of all entries."""
    for key, message in _problems(spec, names):
        yield Failure(Kind.CONFIG_INVALID, message, model=spec.name, where=spec.where(key))


def _problems(spec: ModelSpec, names: Collection[str]) -> Iterator[tuple[str, str]]:
    if not re.fullmatch(MODEL_NAME, spec.name):
        yield "", "A model's name starts with a letter or digit, then has letters, digits, `_`, `.` or `-`."
    if spec.name == "v1":
        yield "", "The name `v1` is reserved for OpenAI's routes. Choose another."
    for key, peers in {"uses": spec.uses, "split": spec.split or ()}.items():
        for peer in (peer for peer in peers if peer not in names):
            yield key, f"`{key}` names `{peer}`, which is not a model here.{did_you_mean(peer, names)}"
    yield from _of_model(spec) if spec.split is None else _of_split(spec, spec.split)


def _of_split(spec: ModelSpec, weights: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    if not any(weights.values()):
        yield "split", "A split needs a model with a weight above 0, as in `{scorer-v1: 90, scorer-v2: 10}`."
    for key in sorted(key.rstrip("_") for key in spec.model_fields_set - {"split", "required"}):
        yield key, f"`{key}` has no effect on a split. Put it in the entries of its members."


def _of_model(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    if not (spec.path or spec.class_ or spec.handler):
        yield "", "A model needs a `path`, a `class`, or both."
    for key in ("sha256", "backend", "optimize", "dtype"):
        if getattr(spec, key) and not (spec.path or (spec.handler and key != "sha256")):
            yield key, f"`{key}` describes the file at `path`, but this model has no `path`."
    if spec.needs_download:
        return  # The rest may depend on what its files are.
    backend = backend_for(spec)
    if spec.task in backend.tasks:
        yield from backend.config_problems(spec)
    else:
        yield "backend", f"The backend {backend.name} cannot run the task {spec.task}."
    if spec.wants_process and (obstacle := backend.isolation_obstacle(spec)):
        key = "isolate" if spec.isolate else "replicas"
        yield key, f"This model cannot run in a process of its own: {obstacle}. Remove `{key}`."
    if spec.isolate is False and (spec.replicas or 1) > 1:
        yield "replicas", "Each replica is a process of its own. Remove `replicas` or `isolate: false`."
    if spec.isolate is False and spec.install_requirements:
        yield (
            "install_requirements",
            "Packages of its own need a process of its own. Remove `isolate: false`.",
        )
    if spec.training and not (spec.class_ or backend.keeps_training_mode):
        yield "training", f"`training` cannot reach a model of the backend {backend.name}. Remove it."
    if spec.training and (spec.optimize or spec.dtype) and not backend.applies_dtype:
        yield "training", "Tuning would turn training mode off. Remove `training`, or `optimize` and `dtype`."
    if spec.uses and not spec.class_:
        yield "uses", "`uses` needs a `class` that calls those models."
    for key, tasks in TASK_KEYS.items():
        if key in spec.model_fields_set and spec.task not in tasks:
            yield key, f"`{key}` belongs to the task {' or '.join(tasks)}, but this model's is {spec.task}."
    if spec.trust_remote_code and not backend.runs_remote_code:
        yield "trust_remote_code", f"The backend {backend.name} never runs code from a model's folder."
    if spec.task in TEXT_TASKS and not spec.tokenizer and not backend.checks_tokenizer:
        yield "task", f"The task {spec.task} needs a `tokenizer`: a tokenizer.json, or its folder."
    if spec.task != "tensor" and not isinstance(spec.warmup, str | None):
        yield "warmup", f"The task {spec.task} makes its own sample. Remove `warmup`, or name a sample file."
    if spec.task == "text-ranking" and spec.activation == "softmax":
        yield "activation", "A ranker gives each text one score, so its `activation` is sigmoid or none."
    if spec.resize and spec.resize < spec.size:
        yield "resize", f"`resize` ({spec.resize}) is smaller than the `size` ({spec.size}) cropped from it."
    if len(spec.mean) not in (1, 3) or len(spec.std) != len(spec.mean):
        yield "mean", "`mean` and `std` need one value each for a grey model, or three each for RGB."


def cycles(specs: Mapping[str, ModelSpec]) -> Iterator[Failure]:
    """A failure for each model that waits, through `uses` or `split`, for itself."""
    graph = {name: spec.needs for name, spec in specs.items() if spec.needs}
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
        for name in cycle[1:]:
            del graph[name]
            key = "split" if specs[name].split else "uses"
            message = f"`{key}` forms a cycle: {listed(cycle).replace(', ', ' -> ')}."
            yield Failure(Kind.CONFIG_INVALID, message, model=name, where=specs[name].where(key))
