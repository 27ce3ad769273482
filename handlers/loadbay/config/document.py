"""A YAML file's data, with the line of every key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from loadbay.config.deployment import Deployment
from loadbay.config.pasted import Pasted


@dataclass(frozen=True)
class Duplicate:
    """A key that one mapping has twice."""

    keys: tuple[str, ...]
    first_line: int
    line: int


@dataclass(frozen=True)
class Scalar:
    text: str
    line: int


@dataclass(frozen=True)
class Document:
    """A parsed config file. It has no `root` when the file is absent, or holds only comments."""

    path: Path
    data: Any = None
    root: yaml.Node | None = field(default=None, repr=False)
    exists: bool = False
    duplicates: tuple[Duplicate, ...] = ()
    refused: tuple[tuple[int, str], ...] = ()
    """Lines that TorchServe's stricter parser refuses, each with what it holds."""
    pasted: tuple[Pasted, ...] = ()
    """Characters that look like YAML's spaces or punctuation, but were read as text."""
    unclear_options: Mapping[str, Scalar] = field(default_factory=dict)
    """By model: a value under a class's `options` that has two readings, such as `no` or `01234`."""
    entry_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """In a config without `models`, where each key of its one model is written. "" is the model itself."""
    label: str = ""
    """What messages call it, where that is not its file's name."""
    host: "Document | None" = field(default=None, repr=False)
    """If this is a repository's config or an edited one: the config that has the frontend's keys."""
    url: str | None = field(default=None, repr=False)
    """For a remote repository's config: what its paths are relative to."""
    own_deployment: Deployment = field(default=Deployment(), repr=False)
    text: str = field(default="", repr=False)
    """What it was parsed from."""
    _keys: dict[int, dict[str, tuple[yaml.Node, yaml.Node]]] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.label or self.path.name

    @property
    def deployment(self) -> Deployment:
        return (self.host or self).own_deployment

    def top_level(self, key: str, default: Any) -> Any:
        """The value of a key outside `loadbay` and `models`, if it has the default's type."""
        data = (self.host or self).data
        value = data.get(key) if isinstance(data, dict) else None
        return value if type(value) is type(default) else default

    def where(self, *keys: str | int) -> str | None:
        """`file:line` of the deepest of these nested keys that the file has."""
        if self.host and keys and keys[0] != "models":
            return self.host.where(*keys)
        if self.root is None:
            return None
        if self.entry_keys and keys[:1] == ("models",):
            keys = self.entry_keys.get(str(keys[2]) if keys[2:] else "", self.entry_keys[""])
        marker = node = self.root
        for key in keys:
            entry = self._entries(node).get(str(key))
            if entry is None:
                break
            marker, node = entry
        return f"{self.name}:{marker.start_mark.line + 1}"

    def _entries(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        # Indexed once, so that locating each of a thousand models takes linear time.
        if id(node) not in self._keys:
            self._keys[id(node)] = dict(children(node))
        return self._keys[id(node)]


def children(node: yaml.Node) -> Iterator[tuple[str, tuple[yaml.Node, yaml.Node]]]:
    """Each key as typed, or each index, with the node that marks its line and the node of its value."""
    if isinstance(node, yaml.MappingNode):
        yield from ((key.value, (key, value)) for key, value in node.value if isinstance(key.value, str))
    elif isinstance(node, yaml.SequenceNode):
        yield from ((str(index), (item, item)) for index, item in enumerate(node.value))
