"""What an unpacked .war says: its nodes, and the edges between them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from loadbay.config.parsing import read_document, read_text
from loadbay.failures import LoadError

MOST_NODES = 64
_MANIFEST = "WAR-INF/MANIFEST.json"
_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class InvalidWorkflow(Exception):
    pass


class Settings(BaseModel):
    """The keys under `models`, for all nodes or for one."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), strict=True, frozen=True)

    url: str | None = None
    """None for a function of the workflow's handler."""
    min_workers: Annotated[int, Field(ge=0)] = 1
    max_workers: Annotated[int, Field(ge=0)] = 1
    batch_size: Annotated[int, Field(ge=1)] = 1
    max_batch_delay: Annotated[int, Field(ge=0)] = 50
    retry_attempts: Annotated[int, Field(ge=0, le=100)] = 1
    timeout_ms: Annotated[int, Field(ge=1, lt=1 << 31)] = 10_000


_SHARED_KEYS = {name.replace("_", "-") for name in Settings.model_fields} - {"url"}


@dataclass(frozen=True)
class WorkflowSpec:
    name: str
    handler: str
    """The file that has the functions."""
    defaults: Settings
    nodes: Mapping[str, Settings]
    parents: Mapping[str, Sequence[str]]
    """Each node comes after its parents."""
    dag_text: str
    """The `dag`, as TorchServe describes it."""

    @property
    def leaves(self) -> list[str]:
        inner = {parent for parents in self.parents.values() for parent in parents}
        return [node for node in self.parents if node not in inner]

    def model_of(self, node: str) -> str:
        return f"{self.name}__{node}"


def read_workflow(folder: Path, name: str | None = None) -> WorkflowSpec:
    """`name` replaces the manifest's. Raises `InvalidWorkflow`."""
    try:
        manifest = _read_manifest(folder)
        data = read_document(_file(folder, manifest.get("specFile"), "specFile")).data
    except LoadError as error:
        failure = error.failures[0]
        raise InvalidWorkflow(f"{failure.where}: {failure.message}") from None
    spec = parse_spec(data, name or manifest.get("workflowName"), str(manifest.get("handler")))
    if not all(node.url for node in spec.nodes.values()):
        _file(folder, manifest.get("handler"), "handler")
    return spec


def parse_spec(data: Any, name: Any, handler: str) -> WorkflowSpec:
    """Raises `InvalidWorkflow`."""
    _check_name(name, "workflow")
    if not (isinstance(data, dict) and isinstance(data.get("dag"), dict)):
        raise InvalidWorkflow("It needs a `dag`, which maps each node to a list of the nodes after it.")
    models = data.get("models") or {}
    if not isinstance(models, dict):
        raise InvalidWorkflow("`models` should map each model's name to its settings.")
    shared = {key: value for key, value in models.items() if key in _SHARED_KEYS}
    defaults, parents = _settings(shared, "models"), _parents(data["dag"])
    function = defaults.model_copy(
        update={"min_workers": 1, "max_workers": 1, "batch_size": 1, "max_batch_delay": 0}
    )
    listed = {key: _model(key, value, shared) for key, value in models.items() if key not in shared}
    nodes = {node: listed.get(node, function) for node in parents}
    edges = (f"{node}=[{', '.join(one or '' for one in after or ())}]" for node, after in data["dag"].items())
    return WorkflowSpec(name, handler, defaults, nodes, parents, f"{{{', '.join(edges)}}}")


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(read_text(_file(folder, _MANIFEST, "manifest")))
    except (ValueError, RecursionError):
        raise InvalidWorkflow(f"{_MANIFEST} is not JSON.") from None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("workflow"), dict)):
        raise InvalidWorkflow("Missing Workflow entry in manifest file.")
    return dict(manifest["workflow"])


def _file(folder: Path, name: Any, role: str) -> Path:
    try:
        path = (folder / name).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return Path(path)
    except (TypeError, ValueError, OSError):
        pass
    raise InvalidWorkflow(f"The archive lacks its {role}, {str(name)[:100]!r}.")


def _check_name(name: Any, what: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidWorkflow(
            f"{str(name)[:100]!r} cannot name a {what}. Use up to 100 letters, digits, `_`, `-` and `.`."
        )


def _model(name: Any, given: Any, shared: dict[str, Any]) -> Settings:
    if not (isinstance(given, dict) and given.get("url")):
        known = ", ".join(sorted(_SHARED_KEYS))
        raise InvalidWorkflow(f"`models.{name}` is neither a model with a `url`, nor one of {known}.")
    return _settings(shared | given, f"models.{name}")


def _settings(given: dict[str, Any], where: str) -> Settings:
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidWorkflow(f"`{where}.{problem['loc'][0]}`: {problem['msg']}.") from None


def _parents(dag: dict[Any, Any]) -> dict[str, list[str]]:
    parents: dict[str, list[str]] = {}
    for node, children in dag.items():
        _check_name(node, "node")
        parents.setdefault(node, [])
        if not isinstance(children, list | None):
            raise InvalidWorkflow(f"`dag.{node}` should be a list of the nodes after it.")
        for child in children or ():
            if child in (None, ""):
                continue
            _check_name(child, "node")
            if node not in parents.setdefault(child, []):
                parents[child].append(node)
        if len(parents) > MOST_NODES:
            raise InvalidWorkflow(f"A workflow may have {MOST_NODES} nodes.")
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        raise InvalidWorkflow(f"The `dag` has a cycle: {' -> '.join(error.args[1])}.") from None
    if len(starts := [node for node in order if not parents[node]]) != 1:
        raise InvalidWorkflow(f"DAG should have only one start node. It has: {', '.join(starts) or 'none'}.")
    return {node: parents[node] for node in order}
