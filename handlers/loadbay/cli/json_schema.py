"""The config as a JSON Schema, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from loadbay.config.schema import MODEL_NAME, Settings
from loadbay.frontends.torchserve.keys import FRONTEND_KEYS, TORCHRUN_KEYS, Key
from loadbay.models.specs import entry_schema
from loadbay.models.tasks.registry import TASKS


def json_schema() -> dict[str, Any]:
    entry = entry_schema({key: field for task in TASKS.values() for key, field in task.new_keys.items()})
    _, shared = models_json_schema([(Settings, "validation"), (entry, "validation")])
    shared["$defs"]["ModelSpec"].pop("required", None)  # One task's required key is not another's.
    keys = shared["$defs"]["ModelSpec"]["properties"]
    for name in ("uses", "mean", "std"):  # one value may stand for a list of one
        keys[name] = {"anyOf": [keys[name], keys[name]["items"]]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "loadbay's model-config.yaml",
        "type": "object",
        "properties": {
            **_properties(FRONTEND_KEYS),
            "torchrun": {"type": "object", "properties": _properties(TORCHRUN_KEYS)},
            "loadbay": {"$ref": "#/$defs/Settings"},
            "models": {
                "type": "object",
                "propertyNames": {"pattern": f"^{MODEL_NAME}$", "not": {"const": "v1"}},
                "additionalProperties": {"$ref": "#/$defs/ModelSpec"},
            },
        },
        "if": {"required": ["loadbay"], "properties": {"loadbay": {"required": ["repository"]}}},
        "else": {"properties": {"models": {"minProperties": 1}}},
        **shared,
    }


def _properties(keys: Mapping[str, Key]) -> dict[str, Any]:
    return {name: key.json_schema for name, key in keys.items()}
