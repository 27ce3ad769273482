"""What an ONNX file holds, read without its weights. The field numbers are those of onnx.proto."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from loadbay.files.formats.protobuf import DamagedMessage, Message, open_message

# TensorProto.DataType, from 1, under torch's names.
_DTYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16"),
    *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_NOT_TENSORS = {4: "sequence", 5: "map", 7: "opaque", 8: "sparse tensor", 9: "optional"}
_PACKED_DATA = {4, 5, 7, 9, 10, 11}
_EXTERNAL = 1
_LEAST_WEIGHT_BYTES = 4096
_KEEP_VALUES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"}


@dataclass(frozen=True)
class Value:
    """One input or output of a graph."""

    name: str
    type: str
    """A tensor's dtype, or else a word such as `sequence`."""
    shape: tuple[int | None, ...] | None = None
    """None for a size that may vary, and in place of the whole if the graph does not declare it."""

    @property
    def is_tensor(self) -> bool:
        return self.type not in _NOT_TENSORS.values()

    def size(self, dimension: int) -> int | None:
        return self.shape[dimension] if self.shape and dimension < len(self.shape) else None

    def __str__(self) -> str:
        sizes = ", ".join(str(size or "any") for size in self.shape or ())
        return f"{self.name[:80]}: {self.type}" + ("" if self.shape is None else f" [{sizes}]")


@dataclass(frozen=True)
class Graph:
    ir_version: int
    opsets: dict[str, int]
    """By domain. ONNX's own is `ai.onnx`."""
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    operators: dict[str, str]
    """An operator of each domain that is used, other than the model's own functions."""
    external: dict[str, int]
    """Each file of external data as the graph names it, with the size that it must reach."""
    sigmoid_outputs: frozenset[str]
    training_layers: list[str]


def read_graph(file: IO[bytes]) -> Graph:
    """Raises `DamagedMessage` or `OverLimit`."""
    model = open_message(file)
    graphs, opsets = model.parts(7), model.parts(8)
    if not graphs or not opsets:
        raise DamagedMessage(f"it has no {'list of opsets' if graphs else 'graph'}")
    graph, contents = graphs[-1], _contents(model)
    return Graph(
        model.integer(1),
        {opset.text(1) or "ai.onnx": opset.integer(2) for opset in opsets},
        # Old exporters list the weights among the inputs.
        tuple(value for value in map(_value, graph.parts(11)) if value.name not in contents.weight_names),
        tuple(map(_value, graph.parts(12))),
        dict(sorted(contents.operators - contents.functions, reverse=True)),
        contents.external,
        frozenset(contents.sigmoid_values.intersection(info.text(1) for info in graph.parts(12))),
        contents.training_layers(),
    )


def weight_ranges(file: IO[bytes] | Any) -> list[tuple[int, int]]:
    """The parts of the file that `read_graph` does not need."""
    return _contents(open_message(file)).weight_ranges


@dataclass
class _Contents:
    """What a walk through all of a model's nodes and tensors finds."""

    operators: set[tuple[str, str]] = field(default_factory=set)
    functions: set[tuple[str, str]] = field(default_factory=set)
    external: dict[str, int] = field(default_factory=dict)
    weight_names: set[str] = field(default_factory=set)
    sigmoid_values: set[str] = field(default_factory=set)
    true_values: set[str] = field(default_factory=set)
    """The constants that hold one byte, 1."""
    dropout_modes: set[str] = field(default_factory=set)
    updates_statistics: bool = False
    weight_ranges: list[tuple[int, int]] = field(default_factory=list)

    def training_layers(self) -> list[str]:
        found = {"batch norm": self.updates_statistics, "dropout": self.dropout_modes & self.true_values}
        return [layer for layer, is_training in found.items() if is_training]

    def add_graph(self, graph: Message) -> set[str]:
        """Returns the names of its weights."""
        names = set()
        for number, part in _parts(graph):
            if number == 1:
                self.add_node(part)
            elif number == 5:
                names.add(self.add_tensor(part))
            elif number == 15:  # a sparse weight: its values and its indices
                names.update(self.add_tensor(tensor) for tensor in (*part.parts(1), *part.parts(2)))
        return names

    def add_node(self, node: Message) -> None:
        names = {4: "", 7: ""}
        for number, part in _parts(node):
            if number in names:
                names[number] = str(part)
            elif number == 5:
                self.add_attribute(part)
        self.operators.add((names[7] or "ai.onnx", names[4]))
        self._follow_values(names[4], node)

    def _follow_values(self, operator: str, node: Message) -> None:
        """A node's inputs are its field 1, and its outputs its field 2."""
        if operator == "Dropout":
            self.dropout_modes.update(map(str, node.parts(1)[2:3]))
        elif operator == "BatchNormalization":
            self.updates_statistics |= len(node.parts(2)) > 1
        elif operator == "Constant":
            tensors = (tensor for attribute in node.parts(5) for tensor in attribute.parts(5))
            if any(_is_true(*part) for tensor in tensors for part in _parts(tensor)):
                self.true_values.add(node.text(2))
        elif operator == "Sigmoid" or (
            operator in _KEEP_VALUES and any(str(one) in self.sigmoid_values for one in node.parts(1)[:1])
        ):
            self.sigmoid_values.update(map(str, node.parts(2)))

    def add_attribute(self, attribute: Message) -> None:
        for number, value in attribute.fields():
            if number in (7, 8, 9):  # a list of numbers or texts, of which a forest has millions
                return
            if isinstance(value, Message) and number in (5, 10):
                self.add_tensor(value)
            elif isinstance(value, Message) and number in (6, 11):
                self.add_graph(value)

    def add_tensor(self, tensor: Message) -> str:
        """Returns its name."""
        name, place, is_external, is_true = "", {}, False, False
        for number, value in tensor.fields():
            if not isinstance(value, Message):
                is_external |= (number, value) == (14, _EXTERNAL)
            elif number == 8:
                name = str(value)
            elif number == 13:
                place[value.text(1)] = value.text(2)
            elif number in _PACKED_DATA and value.end - value.start > _LEAST_WEIGHT_BYTES:
                self.weight_ranges.append((value.start, value.end))
            else:
                is_true |= _is_true(number, value)
        if is_true:
            self.true_values.add(name)
        if is_external:
            location, sizes = place.get("location"), [place.get(key) or "0" for key in ("offset", "length")]
            if not location or "\0" in location or not all(size.isdecimal() for size in sizes):
                raise DamagedMessage(f"the external data of `{name[:80]}` has no valid location")
            self.external[location] = max(self.external.get(location, 0), sum(map(int, sizes)))
        return name


def _contents(model: Message) -> _Contents:
    contents = _Contents()
    for graph in model.parts(7):
        contents.weight_names |= contents.add_graph(graph)
    for function in model.parts(25):
        contents.functions.add((function.text(10), function.text(1)))
        for node in function.parts(7):
            contents.add_node(node)
    return contents


def _is_true(number: int, data: Message) -> bool:
    return number in _PACKED_DATA and data.end - data.start == 1 and str(data) == "\x01"


def _parts(message: Message) -> Iterator[tuple[int, Message]]:
    return ((number, value) for number, value in message.fields() if isinstance(value, Message))


def _value(info: Message) -> Value:
    name = info.text(1)
    for number, form in (part for declared in info.parts(2) for part in _parts(declared)):
        if number in _NOT_TENSORS:
            return Value(name, _NOT_TENSORS[number])
        if number == 1:
            code, shapes = form.integer(1), form.parts(2)
            dtype = _DTYPES[code - 1] if 0 < code <= len(_DTYPES) else f"type {code}"
            return Value(name, dtype, tuple(map(_size, shapes[-1].parts(1))) if shapes else None)
    return Value(name, "undeclared")


def _size(dimension: Message) -> int | None:
    """Some exporters write -1 for a size that may vary."""
    size = dimension.integer(1)
    return size if 0 < size < 1 << 63 else None
