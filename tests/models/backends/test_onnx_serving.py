from io import BytesIO

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

from tests.models.tasks.test_text import TEXTS, WORDS, tokenizer_json
from tests.support.archives import entry_of, failure_of
from tests.support.onnx_graphs import graph, linear, noise, run, save

ROW = [[1] * 64]
LOOKUP = """(int64[n] ids, double[n, 2] scale) => (double[n, 2] scaled, int64[n] doubled) {
    rows = Gather(table, ids)  scaled = Mul(rows, scale)  doubled = Add(ids, ids)
}"""


def served(archive, model, keys="", data=None):
    save(model, archive.folder / "net.onnx", data)
    archive.write("tokenizer.json", tokenizer_json())
    archive.config(f"models: {{net: {{path: net.onnx, {keys}}}}}")
    return archive.client()


def lookup():
    """Its first input has a name that Python's parameters cannot have."""
    model = graph(LOOKUP, table=noise(5, 2, dtype="float64"))
    model.graph.input[0].name = model.graph.node[0].input[1] = "onnx::Gather_9"
    model.graph.node[2].input[:] = ["onnx::Gather_9"] * 2
    return model


def test_every_format_gives_the_runtimes_own_answer_under_the_graphs_names(archive):
    client = served(archive, lookup())
    feed = {"scale": noise(3, 2, dtype="float64"), "onnx::Gather_9": np.array([4, 0, 2])}
    scaled, doubled = run(archive.folder / "net.onnx", feed)
    expected = {"scaled": scaled.tolist(), "doubled": doubled.tolist()}
    lists = {name: array.tolist() for name, array in feed.items()}
    assert client.post("net", json=lists).json() == expected
    assert client.post("net", json=[*reversed(lists.values())]).json() == expected
    tensors = safetensors.numpy.load(client.post("net", safetensors.numpy.save(feed)).content)
    assert {name: array.tolist() for name, array in tensors.items()} == expected
    inputs = [
        {"name": name, "shape": list(feed[name].shape), "datatype": datatype, "data": lists[name]}
        for name, datatype in zip(feed, ["FP64", "INT64"], strict=True)
    ]
    [output] = client.post("net", json={"inputs": inputs, "outputs": [{"name": "doubled"}]}).json()["outputs"]
    assert output["data"] == [8, 0, 4]
    entry = entry_of(client, "net")
    assert (entry["backend"], entry["warmup"]) == ("onnx", "passed")


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [("float16", "float16"), ("float", "float32"), ("bool", "bool"), ("uint8", "uint8"), ("int32", "int32")],
)
def test_a_lone_input_has_the_graphs_type_and_a_lone_output_its_name(archive, declared, dtype):
    client = served(archive, graph(f"({declared}[n] x) => ({declared}[n] y) {{ y = Identity(x) }}"))
    assert client.post("net", json=[1, 0]).json() == [1, 0]
    np.save(body := BytesIO(), np.array([1, 0], dtype))
    assert np.load(BytesIO(client.post("net", body.getvalue()).content)).dtype == dtype
    body = safetensors.numpy.save({"any": np.array([1, 0], dtype)})
    assert list(safetensors.numpy.load(client.post("net", body).content)) == ["y"]
    assert client.post("net", safetensors.numpy.save({"x": np.ones(2)})).status_code == 400


def test_a_wrong_request_gets_400_and_its_batch_is_answered(archive):
    client = served(archive, lookup(), "batch: true")
    wrong = {
        "[any, 2], not scale: float64 [1, 3]": [[1], [[1, 2, 3]]],
        "not scale: float64 [2]": [[1], [1, 2]],
        "out of data bounds": [[5], [[1, 2]]],
        "broadcast": [[1, 2], [[1, 2]] * 3],
        "whole numbers": [[0.5], [[1, 2]]],
        "has 2 inputs": [[1]],
        "inputs are onnx::Gather_9, scale": {"ids": [1], "scale": [[1, 2]]},
    }
    *refused, one, two = client.batch(
        [("net", body) for body in [*wrong.values(), *([[n], [[0, 0]]] for n in (1, 2))]]
    )
    for words, reply in zip(wrong, refused, strict=True):
        assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
        assert "onnxruntime" not in reply.text
    assert [one.json()["doubled"], two.json()["doubled"]] == [[2], [4]]


def test_requests_for_a_fixed_batch_size_are_not_joined(archive):
    client = served(archive, graph("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"), "batch: true")
    replies = client.batch([("net", [[1, 2]]), ("net", [[3, 4]]), ("net", [[1, 2]] * 2)])
    assert [reply.json() for reply in replies[:2]] == [[[-1, -2]], [[-3, -4]]]
    assert replies[2].status_code == 400


def test_a_model_that_refuses_the_guessed_sample_is_unverified(archive):
    text = "(float[n] x) => (float[m, 3] y) { y = Reshape(x, rows) }"
    client = served(archive, graph(text, rows=[-1, 3]))
    assert entry_of(client, "net")["warmup"] == "unverified"
    assert client.post("net", json=[1, 2, 3]).json() == [[1, 2, 3]]
    assert client.post("net", json=[1, 2]).status_code == 400


def test_a_warmup_of_another_type_fails_the_load(archive):
    failure = failure_of(
        served(archive, linear(), "warmup: {shape: [1, 64], dtype: float64}").post("net", json=ROW)
    )
    assert (failure["kind"], "takes x: float32 [any, 64]" in failure["message"]) == ("config_invalid", True)


def test_labels_and_maps_as_scikit_learn_exports_them_are_json(archive):
    text = """(float[n, 2] x) => (string[n] label, seq(map(string, float)) scores) {
        best = ArgMax <axis = 1, keepdims = 0> (x)
        label = ai.onnx.ml.LabelEncoder <keys_int64s = [0, 1], values_strings = ["no", "yes"]> (best)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
    }"""
    client = served(archive, graph(text, '"" : 17, "ai.onnx.ml" : 2'))
    expected = {"label": ["yes"], "scores": [{"no": 0.25, "yes": 0.75}]}
    assert client.post("net", json=[[0.25, 0.75]]).json() == expected


def test_a_graph_takes_strings(archive):
    text = """(string[n, 1] word) => (int64[n, 1] code) {
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["no", "sí"], values_int64s = [4, 7]> (word)
    }"""
    client = served(archive, graph(text, '"" : 17, "ai.onnx.ml" : 2'))
    assert client.post("net", json=[["sí"], ["no"], ["other"]]).json() == [[7], [4], [-1]]
    assert [client.post("net", json=bad).status_code for bad in (["no"], [[1]])] == [400, 400]


@pytest.mark.parametrize(
    ("image", "axes"),
    [("float[n, 3, h, w]", "2, 3"), ("float16[1, 3, 8, 8]", "2, 3"), ("float[4, 8, 8, 3]", "1, 2")],
)
def test_images_reach_any_type_layout_and_batch_size(archive, image, axes):
    text = f"""({image} x) => (int64[n] best, float[n, 3] scores) {{
        floats = Cast <to = 1> (x)
        scores = ReduceMean <axes = [{axes}], keepdims = 0> (floats)
        best = ArgMax <axis = 1, keepdims = 0> (scores)
    }}"""
    keys = "task: image-classification, size: 8, mean: [0, 0, 0], std: [1, 1, 1], labels: [red, green, blue]"
    client, colours, requests = served(archive, graph(text), keys), ["red", "blue", "green"] * 2, []
    for colour in colours:
        Image.new("RGB", (9, 9), colour.replace("green", "lime")).save(file := BytesIO(), "PNG")
        requests.append({"route": "net", "data": file.getvalue()})
    best = [reply.json()[0] for reply in client.batch(requests)]
    assert best == [{"label": colour, "score": pytest.approx(np.e / (np.e + 2))} for colour in colours]


@pytest.mark.parametrize(
    ("inputs", "index", "mask", "keys"),
    [
        ("int64[n, t] attention_mask, int64[n, t] input_ids", "Identity(input_ids)", "attention_mask", ""),
        (
            "int32[n, t] ids, int32[n, t] segment_ids, bool[n, t] input_mask",
            "Add(ids, segment_ids)",
            "input_mask",
            "",
        ),
        ("int64[2, 6] arg0, float[2, 6] arg1", "Identity(arg0)", "arg1", "max_length: 6"),
        ("int64[n, t] ids, int64[n, t] mask, int64[n, t] position_ids", "Add(ids, position_ids)", "mask", ""),
    ],
)
def test_texts_are_fed_by_the_graphs_names_and_types(archive, inputs, index, mask, keys):
    text = f"""({inputs}) => (float[n, t, 3] states) {{
        index = {index}  rows = Gather(table, index)
        floats = Cast <to = 1> ({mask})  column = Unsqueeze(floats, last)  states = Mul(rows, column)
    }}"""
    table = noise(64, 3)
    keys = f"task: text-embedding, tokenizer: tokenizer.json, normalize: false, {keys}"
    client = served(archive, graph(text, table=table, last=[2]), keys)
    step = "position_ids" in inputs
    expected = [
        table[[WORDS.index(word) + at * step for at, word in enumerate(one.split())]].mean(0) for one in TEXTS
    ]
    np.testing.assert_allclose(client.post("net", json=TEXTS).json(), expected, atol=1e-6)


def test_a_class_calls_the_module_or_its_session(archive):
    archive.classes("""
        class Mine(Model):
            def inference(self, inputs):
                plain = lambda x: self.module.session.run(None, {"x": x.numpy()})[0]
                ways = (self.module, lambda x: self.module(x=x), plain)
                return [[float(way(x)[0, 0]) for way in ways] for x in inputs]
    """)
    client = served(archive, linear(), "class: 'mine:Mine'", "net.data")
    assert client.post("net", json=ROW).json() == [3, 3, 3]
    assert entry_of(client, "net")["bytes"] > 64 * 64 * 4


def test_lazy_models_are_evicted_under_a_budget(archive):
    for factor in (2, 3):
        save(linear(factor), archive.folder / f"{factor}.onnx", f"{factor}.data")
    archive.config("""
        loadbay: {memory_budget: 24000}
        models: {two: {path: 2.onnx, load: lazy}, three: {path: 3.onnx, load: lazy}}
    """)
    client = archive.client()
    assert [client.post(name, json=ROW).json()[0][0] for name in ("two", "three", "two")] == [3, 4, 3]
    assert entry_of(client, "three")["state"] == "idle"


def test_a_session_has_the_workers_threads_which_do_not_spin(archive):
    archive.classes("""
        class Mine(Model):
            def postprocess(self, output):
                options = self.module.session.get_session_options()
                spins = options.get_session_config_entry("session.intra_op.allow_spinning")
                return [options.intra_op_num_threads, spins]
    """)
    client = served(archive, linear(), "class: 'mine:Mine'")
    assert client.post("net", json=ROW).json() == [torch.get_num_threads(), "0"]
