"""Parses a config file, and refuses anything that would crash TorchServe's worker in `yaml.safe_load`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError, SafeConstructor

from loadbay.config.document import Document, Duplicate, Scalar, children
from loadbay.config.limits import MOST_BYTES, MOST_LEVELS, LimitError, measure
from loadbay.config.pasted import Pasted, find_characters, find_wrapper
from loadbay.failures import Failure, Kind, LoadError, human_bytes

_TEXT = "tag:yaml.org,2002:str"
_FLOAT = "tag:yaml.org,2002:float"
# PyYAML follows YAML 1.1, which takes the first kind for text, and the second for booleans, octal or base 60.
_FLOAT_IN_YAML_1_2 = re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)[eE][-+]?\d+|[-+]\.\d+")
_UNCLEAR = re.compile(r"yes|no|on|off|[-+]?0[\d_]+|0o[0-7]+|[-+]?\d[\d_]*(:[0-5]?\d)+(\.\d*)?", re.IGNORECASE)
# libyaml is several times faster, but lets these pass where the worker's pure-Python parser does not.
_LIBYAML_IS_LENIENT = re.compile(r"[\t\ufeff]|[|>][-+\d]*#|^[^#\n]*[?!]", re.MULTILINE)


class _Constructor(SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            problem = f"{str(node.value)[:40]!r} is not a valid {node.tag.rpartition(':')[2]}; quote it"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark) from None


def read_document(path: Path) -> Document:
    """Parse a YAML file, or raise a `LoadError` that names the line."""
    return parse_document(path, read_text(path))


def parse_document(path: Path, text: str) -> Document:
    fast = yaml.__with_libyaml__ and not _LIBYAML_IS_LENIENT.search(text)
    loader = yaml.CSafeLoader if fast else yaml.SafeLoader
    try:
        if not fast and yaml.__with_libyaml__:
            _check_limits_with_libyaml(text)
        refused = measure(yaml.parse(text, loader), text)
        root = yaml.compose(text, loader)
        if root is None:
            return Document(path, exists=True)
        duplicates = tuple(_duplicates(root, (), set()))
        _keep_as_typed(root)
        unclear = _read_options_as_yaml_1_2(root)
        data = _Constructor().construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "maximum nesting depth" in problem:  # libyaml looks ahead, and can meet its own limit first
            problem = f"it nests deeper than the limit of {MOST_LEVELS} levels"
        raise _syntax_error(path, text, line, problem) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        hint = "Remove it, and save the file as UTF-8."
        raise _unreadable(path, line, f"it holds the character U+{error.character:04X}", hint) from None
    except (ValueError, OverflowError) as error:  # an escape that is no character
        raise _unreadable(path, 1, str(error)) from None
    pasted = find_characters(text)
    found = None if isinstance(data, dict) else find_wrapper(text) or next(iter(pasted), None)
    if found:
        raise _from_pasting(path, found)
    return Document(
        path,
        data,
        root,
        exists=True,
        duplicates=duplicates,
        refused=tuple(refused),
        pasted=pasted,
        unclear_options=unclear,
        text=text,
    )


def _syntax_error(path: Path, text: str, line: int, problem: str) -> LoadError:
    """Names a pasted character or wrapper near the error, which the parser's own message would not."""
    near = range(line - 2, line + 1)  # a parser may notice late
    characters = (one for one in find_characters(text) if one.line in near)
    found = find_wrapper(text) or next(characters, None)
    if found and found.line <= line:
        return _from_pasting(path, found)
    has_tab = "\t" in "".join(text.split("\n")[max(0, line - 2) : line])
    return _unreadable(path, line, problem, "YAML takes spaces, not tabs." if has_tab else None)


def _from_pasting(path: Path, found: Pasted) -> LoadError:
    return _unreadable(path, found.line, f"it has {found.what}", found.fix)


def _check_limits_with_libyaml(text: str) -> None:
    """The pure-Python parser takes seconds to reach a limit. Syntax errors are still left to it."""
    try:
        measure(yaml.parse(text, yaml.CSafeLoader), text)
    except LimitError:
        raise
    except yaml.YAMLError:
        return


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise _unreadable(path, 1, "it is not a file")
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        kind = Kind.PERMISSION_DENIED if isinstance(error, PermissionError) else Kind.ARTIFACT_MISSING
        raise LoadError(
            Failure(kind, f"Cannot read {path.name}: {error.strerror}.", where=path.name)
        ) from None
    if len(content) > MOST_BYTES:
        hint = "Move long lists, such as labels, to files of their own."
        raise _unreadable(path, 1, f"it is over the size limit of {human_bytes(MOST_BYTES)}", hint)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        hint = "Save it as UTF-8. The server reads neither UTF-16 nor a Windows code page."
        raise _unreadable(path, line, "it is not UTF-8", hint) from None


def _unreadable(path: Path, line: int, problem: str, hint: str | None = None) -> LoadError:
    message = f"Cannot read this YAML: {problem}."
    return LoadError(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=f"{path.name}:{line}"))


def _duplicates(node: yaml.Node, keys: tuple[str, ...], visited: set[int]) -> Iterator[Duplicate]:
    visited.add(id(node))
    lines: dict[str, int] = {}
    for name, (key, value) in children(node):
        if name in lines and name != "<<":
            yield Duplicate((*keys, name), lines[name], key.start_mark.line + 1)
        lines.setdefault(name, key.start_mark.line + 1)
        if not isinstance(value, yaml.ScalarNode) and id(value) not in visited:
            yield from _duplicates(value, (*keys, name), visited)


def _keep_as_typed(root: yaml.Node) -> None:
    """Marks names and labels as text. YAML would read the name `1.10` as 1.1, and `no` as false."""
    constructor = _Constructor()

    def entries(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
        if isinstance(node, yaml.MappingNode):
            constructor.flatten_mapping(node)
        return [entry for _, entry in children(node)]

    def under(nodes: list[yaml.Node], *keys: str) -> list[yaml.Node]:
        return [value for node in nodes for key, value in entries(node) if key.value in keys]

    settings = under([root], "loadbay")
    models = [entry for section in under([root], "models") for entry in entries(section)]
    texts = [name for name, _ in models] + under(settings, "default", "requires")
    texts += under([entry for _, entry in models], "uses", "labels", "sha256", "path", "tokenizer")
    texts += [name for split in under([entry for _, entry in models], "split") for name, _ in entries(split)]
    for node in texts + [value for text in texts for _, (_, value) in children(text)]:
        if isinstance(node, yaml.ScalarNode) and node.tag != _TEXT and not node.tag.endswith(":null"):
            constructor.construct_object(node)  # an invalid date such as 2024-13-01 would crash the worker
            node.tag = _TEXT


def _read_options_as_yaml_1_2(root: yaml.Node) -> dict[str, Scalar]:
    """In a class's options, makes `1e-3` a number. Returns the values that YAML 1.1 and 1.2 disagree on."""
    unclear = {}
    for name, (_, entry) in children(_under(root, "models") or yaml.ScalarNode(_TEXT, "")):
        options = _under(entry, "options") if _under(entry, "class") else None
        for node in _plain_scalars(options) if options else ():
            if node.tag == _TEXT and _FLOAT_IN_YAML_1_2.fullmatch(node.value):
                node.tag = _FLOAT
            elif _UNCLEAR.fullmatch(node.value):
                unclear[name] = Scalar(node.value, node.start_mark.line + 1)
    return unclear


def _under(node: yaml.Node, key: str) -> yaml.Node | None:
    return next((value for name, (_, value) in children(node) if name == key), None)


def _plain_scalars(node: yaml.Node) -> Iterator[yaml.ScalarNode]:
    """The keys and values that have no quotes."""
    if isinstance(node, yaml.ScalarNode) and not node.style:
        yield node
    for _, (key, value) in children(node):
        for inner in {key, value}:
            yield from _plain_scalars(inner)
