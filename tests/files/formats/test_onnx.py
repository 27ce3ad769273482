from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.files.formats.onnx import Value, read_graph, weight_ranges
from loadbay.files.formats.protobuf import DamagedMessage
from loadbay.files.formats.zips import OverLimit
from tests.support.onnx_graphs import graph, linear, onnx, save

NESTED = """(bool c) => (float[2] y) {
    y = If(c) <
        then_branch = yes () => (float[2] a) { a = mine.Twice(w) },
        else_branch = no () => (float[2] b) { k = Constant <value_floats = [1.0, 2.0]> ()  b = other.Op(k) }
    >
}
<domain: "mine", opset_import: ["" : 17]> Twice (x) => (y) { y = Add(x, x) }
"""
SMALL = graph(NESTED, w=np.ones(2, "float32")).SerializeToString()
SIZES = st.one_of(st.integers(1, 2**40), st.sampled_from(["batch", None, -1]))


@given(
    st.text(min_size=1), st.sampled_from(["float16", "int64", "bool", "uint8"]), st.none() | st.lists(SIZES)
)
def test_inputs_are_read_as_onnx_writes_them(name, dtype, shape):
    model = graph("() => (float y) {}")
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    sizes = shape and [size if isinstance(size, int) and size > 0 else None for size in shape]
    expected = Value(name, dtype, None if shape is None else tuple(sizes))
    assert read_graph(BytesIO(model.SerializeToString())).inputs == (expected,)


def test_operators_are_found_in_branches_and_a_models_own_function_is_none():
    assert read_graph(BytesIO(SMALL)).operators == {"ai.onnx": "Add", "other": "Op"}


def test_weights_that_are_listed_as_inputs_are_not_inputs():
    model = graph("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.ones(2, "float32"))
    assert [one.name for one in read_graph(BytesIO(model.SerializeToString())).inputs] == ["x"]


def test_external_data_is_found_in_a_constant(tmp_path):
    model = graph("() => (float[9] y) {}")
    value = onnx.numpy_helper.from_array(np.ones(9, "float32"))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["y"], value=value))
    with save(model, tmp_path / "net.onnx", "net.data").open("rb") as file:
        assert read_graph(file).external == {"net.data": 36}


def test_the_graph_is_the_same_without_its_weights():
    whole = linear().SerializeToString()
    [(start, end)] = weight_ranges(BytesIO(whole))
    assert end - start == 64 * 64 * 4
    assert read_graph(BytesIO(whole[:start] + bytes(end - start) + whole[end:])) == read_graph(BytesIO(whole))


@given(st.data())
def test_a_file_cut_anywhere_is_damaged(data):
    whole = linear().SerializeToString()
    with pytest.raises(DamagedMessage):
        read_graph(
            BytesIO(whole[: data.draw(st.integers(0, 200) | st.integers(len(whole) - 200, len(whole) - 1))])
        )


@given(st.integers(0, len(SMALL)), st.binary(min_size=1, max_size=12))
def test_any_damage_is_read_or_named(at, junk):
    with suppress(DamagedMessage, OverLimit):
        found = read_graph(BytesIO(SMALL[:at] + junk + SMALL[at + len(junk) :]))
        assert found.opsets


def test_deep_nesting_is_over_a_limit():
    def field(number, content):
        return bytes([number << 3 | 2, len(content) & 127 | 128, len(content) >> 7]) + content

    nested = b""
    for _ in range(500):
        nested = field(1, field(5, field(6, nested)))
    with pytest.raises(OverLimit, match="100 levels"):
        read_graph(BytesIO(field(7, nested) + field(8, b"")))
