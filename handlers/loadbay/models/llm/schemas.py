"""Rewrites a JSON Schema into one that llguidance enforces exactly, or refuses it.

llguidance reads numbers as doubles, lets an object repeat a key, and ignores the keywords of other drafts.
"""

import math
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from loadbay.model import BadRequest

Schema = Mapping[str, Any]

MAX_PATTERN_CHARACTERS = 1024
_MAX_DEPTH = 100
_EXACT = 2**53

_LENGTHS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_COPIED = {"type", "required", "format", *_LENGTHS}
_EXACT_VALUES = {"const", "enum", "multipleOf"}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""Each with the direction in which it gets stricter."""
_LISTS = {"prefixItems", "allOf", "anyOf", "oneOf"}
# The other keywords, of any draft, that an answer could break. Those that no draft has are annotations.
_REFUSED = {
    *("not", "if", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "divisibleBy", "extends", "disallow"),
}

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = rf"^(?:{_YEAR}-(?:0[13-9]-\d\d|1\d-\d\d|02-(?:[01]\d|2[0-8]))|{_LEAP_YEAR}-02-29)"
_SECOND = r"\d\d:\d\d:[0-5]"
# What llguidance's own formats lack. They allow any 29 February, and a leap second in any minute.
_FORMATS: dict[str, Schema] = {
    "date": {"pattern": _DAY},
    "time": {"pattern": f"^{_SECOND}"},
    "date-time": {"pattern": f"{_DAY}[tT]{_SECOND}"},
    "hostname": {"maxLength": 253},
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


def enforceable(schema: Schema) -> dict[str, Any]:
    """The new schema holds only the keywords that have been looked at. What fits it fits the original."""
    rewriter = _Rewriter(schema)
    return {**rewriter.rewritten(schema, 0, has_own_id=False), "$defs": rewriter.definitions}


def unsupported(reason: str) -> BadRequest:
    return BadRequest(f"The schema is not supported: {reason:.300}")


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._has_prefix_items = not re.search("draft-0|2019-09", str(root.get("$schema")))
        self._names: dict[str, str] = {}
        self.definitions: dict[str, Any] = {}

    def rewritten(self, schema: Any, depth: int, *, has_own_id: bool) -> Any:
        """`has_own_id` says that a schema around this one has an `$id`, which references would start from."""
        if not isinstance(schema, Mapping):
            return schema  # true, false, or a mistake that llguidance names
        if depth > _MAX_DEPTH:
            raise unsupported(f"it is nested more than {_MAX_DEPTH} deep.")
        has_own_id = has_own_id or self._has_own_id(schema)
        if "$ref" in schema and has_own_id:
            raise unsupported("`$ref` cannot be inside a subschema that has an `$id`.")

        def inner(one: Any) -> Any:
            return self.rewritten(one, depth + 1, has_own_id=has_own_id)

        new: dict[str, Any] = {}
        for key, value in self._in_the_latest_draft(schema).items():
            if key in ("items", "additionalProperties"):
                new[key] = inner(value)
            elif key in _LISTS:
                new[key] = [inner(one) for one in _of_type(key, value, list)]
            elif key == "properties":
                new[key] = {name: inner(one) for name, one in _of_type(key, value, dict).items()}
            elif key == "patternProperties":
                new[key] = {_pattern(name): inner(one) for name, one in _of_type(key, value, dict).items()}
            elif key == "$ref":
                new[key] = self._reference(_of_type(key, value, str), depth)
            else:
                new |= _plain_keyword(key, value)
        _check_min_properties(new)
        if stricter := _FORMATS.get(str(new.get("format"))):
            new["allOf"] = [*new.get("allOf", ()), stricter]
        return new

    def _in_the_latest_draft(self, schema: Schema) -> Schema:
        new = dict(schema)
        if "prefixItems" in new and (not self._has_prefix_items or isinstance(new.get("items"), list)):
            raise unsupported("`prefixItems` cannot go with an older draft's `$schema` or `items`.")
        if isinstance(new.get("items"), list):
            new["prefixItems"], new["items"] = new["items"], new.get("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
                new[exclusive] = new.pop(bound)
        if new.get("uniqueItems") is False:
            del new["uniqueItems"]
        return new

    def _reference(self, pointer: str, depth: int) -> str:
        if pointer not in self._names:
            name = self._names[pointer] = str(len(self._names))
            target, has_own_id = self._look_up(pointer)
            self.definitions[name] = self.rewritten(target, depth + 1, has_own_id=has_own_id)
        return f"#/$defs/{self._names[pointer]}"

    def _look_up(self, pointer: str) -> tuple[Any, bool]:
        start, *steps = unquote(pointer).split("/")
        if start != "#":
            raise unsupported(f"`$ref` should be a pointer such as #/$defs/name, not {pointer}.")
        found: Any = self._root
        has_own_id = False
        try:
            for step in steps:
                has_own_id = has_own_id or self._has_own_id(found)
                key = int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
                found = found[key]
        except (LookupError, TypeError, ValueError):
            raise unsupported(f"it holds no {pointer}.") from None
        return found, has_own_id

    def _has_own_id(self, schema: Any) -> bool:
        name = schema.get("$id") if isinstance(schema, Mapping) and schema is not self._root else None
        return isinstance(name, str) and not name.startswith("#")


def _plain_keyword(key: str, value: Any) -> Schema:
    """For a keyword that holds no schema. An annotation is dropped."""
    if key in _REFUSED:
        raise unsupported(f"`{key}` cannot be enforced.")
    if key == "pattern":
        return {key: _pattern(_of_type(key, value, str))}
    if key in _BOUNDS:
        return {key: _bound(key, value)}
    if key in _EXACT_VALUES and _holds_large_number(value):
        raise unsupported(f"a number in `{key}` must be nearer to 0 than {_EXACT}.")
    return {key: value} if key in _COPIED or key in _EXACT_VALUES else {}


def _of_type(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise unsupported(f"`{key}` cannot be {value!r}.")
    return value


def _holds_large_number(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_large_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) >= _EXACT


def _bound(key: str, value: Any) -> Any:
    """A far bound, such as that of a 64-bit integer, is moved inwards by more than a double's rounding."""
    if not isinstance(value, int | float) or abs(value) < _EXACT:
        return value
    if value * _BOUNDS[key] > 0:
        raise unsupported(f"`{key}` must allow a number that is nearer to 0 than {_EXACT}.")
    return math.nextafter(math.nextafter(value, 0), 0)


def _check_min_properties(schema: Schema) -> None:
    required = {str(name) for name in _of_type("required", schema.get("required", []), list)}
    if _of_type("minProperties", schema.get("minProperties", 0), int) > len(required) + 1:
        raise unsupported(
            "`minProperties` may be at most one more than the number of `required` names, "
            "since nothing keeps the model from repeating a name."
        )


def _pattern(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise unsupported(
            f"a pattern has {len(pattern):,} characters, and may have {MAX_PATTERN_CHARACTERS:,}."
        )
    return _ESCAPE_OR_CLASS.sub(_without_set_operations, pattern)


def _without_set_operations(found: re.Match[str]) -> str:
    """In a class, Rust's `[`, `&&`, `~~` and `--` combine sets, while JSON Schema's are characters."""
    if not found[0].startswith("["):
        return found[0]
    members = re.findall(r"\\.|--|.", found[0][1:-1], re.DOTALL)
    if "--" in members:
        raise unsupported(f"the class {found[0]} is ambiguous. Escape its hyphen.")
    return "[" + "".join(f"\\{one}" if one in "[&~" else one for one in members) + "]"
