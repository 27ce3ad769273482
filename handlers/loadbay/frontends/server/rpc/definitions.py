"""Makes protobuf's message classes from tables, so that no compiler or generated code is needed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Fields = Mapping[int, str]
"""By number, as in a .proto file: `string id`, `repeated int64 shape`, `map bytes input`, `oneof bool flag`.

A map's keys are strings. A message has at most one `oneof`, which also serves for an `optional` field.
"""

_Field = descriptor_pb2.FieldDescriptorProto
_PACKAGE = "loadbay"


def define(messages: Mapping[str, Fields]) -> dict[str, Any]:
    """The classes are in a pool of their own. Only numbers and types go over the wire, never names."""
    file = descriptor_pb2.FileDescriptorProto(name="loadbay.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            _add_field(message, number, *declaration.split())
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        for name in messages
    }


def _add_field(message: Any, number: int, *words: str) -> None:
    *label, type_, name = words
    if label == ["map"]:
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, "string", "key")
        _add_field(entry, 2, type_, "value")
        label, type_ = ["repeated"], f"{message.name}.{entry.name}"
    field = message.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if label == ["repeated"] else _Field.LABEL_OPTIONAL
    if type_.islower():
        field.type = _Field.Type.Value(f"TYPE_{type_.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{type_}"
    if label == ["oneof"]:
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0
