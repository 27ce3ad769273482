"""Finds the layers that a file has fixed in training mode. Calling `eval()` on it cannot change them."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

# By a word in the operator's name: the layer, and its arguments after the first as TorchScript orders them.
_OPERATORS = {
    "dropout": ("dropout", "p train"),
    "batch_norm": ("batch norm", "weight bias running_mean running_var train"),
    "instance_norm": ("instance norm", "weight bias running_mean running_var train"),
    "rrelu": ("RReLU", "lower upper train"),
    "lstm": ("dropout", "hx params has_biases num_layers p train"),
    "gru": ("dropout", "hx params has_biases num_layers p train"),
    "rnn_": ("dropout", "hx params has_biases num_layers p train"),
    "scaled_dot_product_attention": ("dropout", "key value attn_mask p"),
    "bernoulli_": ("stochastic depth", ""),
}
_SYNONYMS = {"training": "train", "use_input_stats": "train", "dropout": "p", "dropout_p": "p"}
_WORD = re.compile("|".join(_OPERATORS))
_EXPORTED_CALL = re.compile(
    rf'"target": ?"torch\.ops\.aten\.\w*?({_WORD.pattern})[\w.]*", ?"inputs": ?'.encode()
)
_MAY_BE_TRAINING = re.compile("True|attention|bernoulli")
_ALIAS = re.compile(r"(_\d+) = (__torch__\.torch\.nn\.functional\.[\w.]+)")
_MOST_CALLS = 5000
_LONGEST_CALL = 20_000
_A_VALUE = object()
"""An argument that is no constant."""


def in_torchscript(sources: Iterable[bytes]) -> list[str]:
    """A scripted layer asks for its mode at each call, so only a trace or a constant shows here."""
    lines = dict.fromkeys(line for source in sources for line in _suspect_lines(source.decode("latin-1")))
    return sorted({layer for line in islice(lines, _MOST_CALLS) for layer in _layers_in(line)})


def in_exported_graph(graph: bytes) -> list[str]:
    found = set()
    for call in islice(_EXPORTED_CALL.finditer(graph), _MOST_CALLS):
        with suppress(ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
            inputs, _ = json.JSONDecoder().raw_decode(graph[call.end() : call.end() + _LONGEST_CALL].decode())
            arguments = {_SYNONYMS.get(one["name"], one["name"]): _exported(one["arg"]) for one in inputs}
            word = call[1].decode()
            if _is_training(word, arguments):
                found.add(_OPERATORS[word][0])
    return sorted(found)


def _is_training(word: str, arguments: Mapping[str, Any]) -> bool:
    takes, rate = _OPERATORS[word][1].split(), arguments.get("p")
    return (
        ("train" not in takes or arguments.get("train") is True)
        and ("p" not in takes or (isinstance(rate, float) and rate > 0))
        # A norm that keeps no running statistics uses the batch's in either mode.
        and ("running_mean" not in takes or arguments.get("running_mean") is not None)
    )


def _exported(argument: Mapping[str, Any]) -> Any:
    kind, value = next(iter(argument.items()))
    return None if kind == "as_none" else value


def _suspect_lines(source: str) -> Iterator[str]:
    """Lines under an `if` are left out, since it may test the mode."""
    if not any(word in source for word in _OPERATORS):
        return
    aliases: dict[str, str] = {}
    branch_indent = None
    for line in source.splitlines():
        code = line.lstrip()
        indent = len(line) - len(code)
        if (branch_indent is not None and indent > branch_indent) or len(code) > _LONGEST_CALL:
            continue
        branch_indent = indent if code.startswith(("if ", "else:")) else None
        if alias := _ALIAS.fullmatch(code):
            aliases[alias[1]] = alias[2]
        elif aliases:
            code = re.sub(r"\b_\d+(?=\()", lambda name: aliases.get(name[0], name[0]), code)
        if _MAY_BE_TRAINING.search(code) and _WORD.search(code):
            yield code


def _layers_in(line: str) -> Iterator[str]:
    try:
        calls = [node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for call in calls:
        if not isinstance(call.func, ast.Attribute) or not (word := _WORD.search(call.func.attr)):
            continue
        layer, names = _OPERATORS[word[0]]
        if "norm" in layer and "nn.functional" in ast.unparse(call.func):
            continue  # A scripted norm has a constant mode only if it keeps no statistics.
        values = [one.value if isinstance(one, ast.Constant) else _A_VALUE for one in call.args[1:]]
        if _is_training(word[0], dict(zip(names.split(), values, strict=False))):
            yield layer
