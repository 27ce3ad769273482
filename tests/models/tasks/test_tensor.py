import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load, save

from loadbay import BadRequest, Model, Request
from loadbay.failures import LoadError

JSON = {"Content-Type": "application/json"}
SAMPLE = {"shape": [1, 4]}
quick = settings(max_examples=60, deadline=None, derandomize=True)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def oip(**changes):
    return {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4], **changes}]}


def ask(served, body, headers=None):
    task, model = served
    request = Request(body, headers)
    with torch.inference_mode():
        return task.answer(model.predict([request])[0], request).body


def pair(left, right):
    return left - right, {"same": left, "again": left}


@pytest.fixture(scope="module")
def echo(assemble):
    return assemble(torch.jit.script(torch.nn.Identity()))


@pytest.fixture(scope="module")
def linear(assemble):
    task, model = assemble(torch.jit.trace(torch.nn.Linear(4, 2), torch.ones(1, 4)), warmup=SAMPLE)
    assert task.warm_up(model)
    return task, model


any_array = st.sampled_from(["?", "u1", "i1", "i4", "i8", "f2", "f4", "f8"]).flatmap(
    lambda dtype: arrays.arrays(
        dtype,
        arrays.array_shapes(min_dims=0),
        elements={"allow_nan": False, "allow_infinity": False} if dtype[0] == "f" else None,
    )
)


@quick
@given(any_array, st.sampled_from("<>"), st.sampled_from("CF"))
def test_binary_formats_return_what_was_sent(echo, array, endian, order):
    sent = np.array(array, array.dtype.newbyteorder(endian), order=order)
    from_npy = np.load(io.BytesIO(ask(echo, npy(sent))))
    from_safetensors = load(ask(echo, save({"x": torch.tensor(array)})))["output_0"].numpy()
    for answer in (from_npy, from_safetensors):
        assert (answer.dtype, answer.shape) == (array.dtype, array.shape)
        np.testing.assert_array_equal(answer, array)


@quick
@given(any_array)
def test_json_formats_return_what_was_sent(echo, array):
    kind = {"b": "BOOL", "u": "UINT", "i": "INT", "f": "FP"}[array.dtype.kind]
    datatype = kind if kind == "BOOL" else f"{kind}{array.itemsize * 8}"
    body = {"id": "7", **oip(shape=list(array.shape), datatype=datatype, data=array.ravel().tolist())}
    answer = json.loads(ask(echo, json.dumps(body).encode()))
    [output] = answer["outputs"]
    assert (answer["id"], answer["model_name"], output["datatype"]) == ("7", "m", datatype)
    np.testing.assert_array_equal(np.array(output["data"], array.dtype).reshape(output["shape"]), array)
    if array.dtype == np.float32:
        np.testing.assert_array_equal(np.float32(json.loads(ask(echo, array.tolist()))), array)


@quick
@given(st.sampled_from([npy(np.ones((1, 4), "f4")), save({"x": torch.ones(1, 4)})]), st.data())
def test_a_damaged_body_is_answered_or_refused(linear, body, data):
    at = data.draw(st.integers(0, len(body)))
    try:
        tensor = linear[0].preprocess(Request(body[:at] + data.draw(st.binary(max_size=2)) + body[at + 1 :]))
    except BadRequest:
        return
    assert tensor.numel() == 4


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b"", {}, "empty"),
        (b"[[1,", JSON, "not valid JSON"),
        (b"1,2", {"content-type": "text/csv"}, "not text/csv"),
        (b"[1]", {"content-type": "application/x-npy"}, "not a usable .npy"),
        ([], {}, "no values"),
        ({}, {}, "no values"),
        ([[1, 2], [3]], {}, "ragged"),
        ([[1], 2], {}, "ragged"),
        ([["1"]], {}, "holds text"),
        ([[None]], {}, "holds null"),
        ([[1e60] * 4], {}, "out of range"),
        (b"[" * 99 + b"]" * 99, JSON, "32 dimensions"),
        ([[1, 2, 3]], {}, r"^The model rejected float32 \[1, 3\]. Warm-up used float32 \[1, 4\]. [^\n]*$"),
        (npy(np.ones((1, 4))), {}, "has float64"),
        (npy(np.array([{}])), {}, "Python objects"),
        (npy_header((10**6, 10**6)), {}, "claims"),
        (oip(shape=[10**9, 10**9]), {}, "has the shape"),
        (oip(datatype="BYTES"), {}, "Use one of"),
        (oip(datatype="INT8", data=[1, 2, 3, 300]), {}, "whole numbers"),
        (oip(datatype="INT8", data=[1, 2, 3, 0.5]), {}, "whole numbers"),
        (oip(shape=None), {}, "inputs.0.shape"),
        ({**oip(), "outputs": [{"name": "y"}]}, {}, "outputs are output_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_reason(linear, body, headers, message):
    with pytest.raises(BadRequest, match=message):
        ask(linear, body, headers)


def test_several_inputs_and_outputs_keep_their_names_and_order(assemble):
    served = task, model = assemble(torch.jit.script(pair), warmup=[{"shape": [1], "dtype": "int64"}] * 2)
    assert task.warm_up(model)
    for body in ([[5], [2]], {"right": [2], "left": [5]}, {"input-1": [2], "input-0": [5]}):
        assert json.loads(ask(served, body)) == [[3], {"same": [5], "again": [5]}]
    answer = load(ask(served, save({"right": torch.tensor([2]), "left": torch.tensor([5])})))
    assert {k: v.item() for k, v in answer.items()} == {
        "output_0": 3,
        "output_1.same": 5,
        "output_1.again": 5,
    }
    with pytest.raises(BadRequest, match="inputs are left, right"):
        ask(served, {"a": [1], "b": [2]})


@pytest.mark.parametrize(("batch", "calls"), [(True, [[4, 4], [1, 5], [4], [4]]), (None, None)])
def test_requests_are_joined_only_when_the_config_allows(assemble, counted, batch, calls):
    module = counted(torch.jit.script(torch.nn.Softmax(-1)))
    _, model = assemble(module, batch=batch)
    inputs = [torch.rand(shape) for shape in [(1, 4), (1, 5), (3, 4), (4,), (4,)]]
    torch.testing.assert_close(model.predict(inputs), [one.softmax(-1) for one in inputs])
    assert module.shapes == (calls or [list(one.shape) for one in inputs])


def test_an_output_without_a_row_for_each_input_is_not_split(assemble):
    _, model = assemble(torch.jit.trace(lambda x: x.sum(), torch.ones(1, 2)), batch=True)
    assert model.predict([[[1, 2]], [[3, 4]]]) == [3, 7]


def test_a_fault_of_the_model_is_not_blamed_on_the_request(assemble):
    def faulty(x):
        if bool(x.sum() > 0):
            raise ValueError("the cache is stale")
        return x

    with pytest.raises(torch.jit.Error, match="stale"):
        ask(assemble(torch.jit.script(faulty)), [1])


def test_warm_up_says_whether_it_verified_anything(assemble, linear):
    class Own(Model):
        def preprocess(self, request):
            return torch.full((1, 4), float(request.text))

    def warmed(*args, **keys):
        task, model = assemble(linear[1].module, *args, **keys)
        return task.warm_up(model)

    assert not warmed()
    assert warmed(Own, warmup=SAMPLE)
    assert warmed(Own, warmup="one.txt", files={"one.txt": "2"})
    assert warmed(warmup="one.npy", files={"one.npy": npy(np.ones((1, 4), "f4"))})
    for warmup, kind in [({"shape": [1, 3]}, "config_invalid"), ("absent.json", "artifact_missing")]:
        with pytest.raises(LoadError) as caught:
            warmed(warmup=warmup)
        assert (caught.value.failures[0].kind, caught.value.failures[0].where) == (
            kind,
            "model-config.yaml:4",
        )


def test_a_warm_up_output_on_the_meta_device_fails_the_load(assemble):
    task, model = assemble(
        torch.jit.trace(lambda x: x.to("meta"), torch.ones(1), check_trace=False), warmup=SAMPLE
    )
    with pytest.raises(LoadError) as caught:
        task.warm_up(model)
    assert caught.value.failures[0].kind == "meta_tensor"


def test_floats_for_an_embedding_are_the_clients_fault(assemble):
    with pytest.raises(BadRequest, match="Long, Int"):
        ask(assemble(torch.nn.Embedding(2, 2)), [1.0])
