"""The rules that the schema cannot express: contradictions between keys, and references between models."""

import re
from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from loadbay.config.schema import MODEL_NAME, ModelSpec
from loadbay.failures import Failure, Kind, did_you_mean, listed


def entry_problems(spec: ModelSpec, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each faulty key of one entry, with a message. `names` are those of all entries."""
    if not re.fullmatch(MODEL_NAME, spec.name):
        yield "", "A model's name starts with a letter or digit, then has letters, digits, `_`, `.` or `-`."
    if spec.name == "v1":
        yield "", "The name `v1` is reserved for OpenAI's routes. Choose another."
    if spec.shadow == spec.name:
        yield "shadow", "`shadow` names the model itself. Name the one that is to get copies of its requests."
    elif spec.shadow and (spec.split or {}).get(spec.shadow):
        yield "shadow", f"`{spec.shadow}` already answers for this split. A shadow needs an entry of its own."
    shadows = [] if spec.shadow is None else [spec.shadow]
    for key, peers in {"uses": spec.uses, "split": spec.split or (), "shadow": shadows}.items():
        for peer in (peer for peer in peers if peer not in names):
            yield key, f"`{key}` names `{peer}`, which is not a model here.{did_you_mean(peer, names)}"
    yield from _of_model(spec) if spec.split is None else _of_split(spec, spec.split)


def _of_split(spec: ModelSpec, shares: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    if not any(shares.values()):
        yield "split", "A split needs a model with a weight above 0, as in `{scorer-v1: 90, scorer-v2: 10}`."
    for key in sorted(key.rstrip("_") for key in spec.model_fields_set - {"split", "shadow", "required"}):
        yield key, f"`{key}` has no effect on a split. Put it in the entries of its members."


def _of_model(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    if not (spec.path or spec.class_ or spec.handler):
        yield "", "A model needs a `path`, a `class`, or both."
    for key in ("sha256", "backend", "optimize", "dtype"):
        if getattr(spec, key) and not (spec.path or (spec.handler and key != "sha256")):
            yield key, f"`{key}` describes the file at `path`, but this model has no `path`."
    if spec.isolate is False and spec.most_replicas > 1:
        yield "replicas", "Each replica is a process of its own. Remove `replicas` or `isolate: false`."
    if spec.isolate is False and spec.install_requirements:
        yield (
            "install_requirements",
            "Packages of its own need a process of its own. Remove `isolate: false`.",
        )
    if spec.uses and not spec.class_:
        yield "uses", "`uses` needs a `class` that calls those models."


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
