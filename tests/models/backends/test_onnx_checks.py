import subprocess
import sys

import numpy as np
import pytest

from loadbay import check
from loadbay.cli.archiver import pack
from loadbay.failures import diagnose
from tests.models.tasks.test_text import tokenizer_json
from tests.support.archives import entry_of, failure_of
from tests.support.onnx_graphs import graph, linear, noise, onnx, onnxruntime, save

IMAGE, TEXT = "task: image-classification", "task: text-embedding, tokenizer: tokenizer.json"


def only_failure(archive, keys=""):
    archive.config(f"maxWorkers: 1\nminWorkers: 1\nmodels: {{net: {{path: net.onnx, {keys}}}}}")
    [failure] = check(archive.folder).failures
    assert failure.model == "net"
    return failure


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        weight.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def link_out(data):
    data.symlink_to(data.rename(data.parents[1] / data.name))


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (lambda net, data: net.write_bytes(net.read_bytes()[:-30]), "artifact_corrupt", "truncated"),
        (lambda net, data: net.write_text("Some notes."), "artifact_corrupt", "is not ONNX"),
        (lambda net, data: data.unlink(), "artifact_missing", "net.data, which is missing"),
        (lambda net, data: data.write_bytes(bytes(1000)), "artifact_corrupt", "has 1,000 of its"),
        (lambda net, data: data.write_text("version https://git-lfs"), "artifact_corrupt", "LFS pointer"),
        (lambda net, data: relocated(net, "../archive/net.data"), "artifact_format", "out of its folder"),
        (lambda net, data: relocated(net, str(data)), "artifact_format", "out of its folder"),
        (lambda net, data: link_out(data), "artifact_format", "out of its folder"),
    ],
)
def test_a_damaged_model_is_named_by_check_and_fails_alone(archive, damage, kind, words):
    damage(save(linear(), archive.folder / "net.onnx", "net.data"), archive.folder / "net.data")
    failure = only_failure(archive)
    assert (failure.kind, words in failure.message) == (kind, True), failure
    save(linear(), archive.folder / "good.onnx")
    archive.config("models: {net: {path: net.onnx}, good: {path: good.onnx}}")
    client = archive.client()
    assert failure_of(client.post("net", json=[[1] * 64]))["kind"] == kind
    assert client.post("good", json=[[1] * 64]).json() == [[3] * 64]


def test_links_into_one_folder_are_served_as_from_hugging_faces_cache(archive, tmp_path):
    save(linear(), tmp_path / "blobs/net.onnx", "net.data")
    for name, blob in {"net.onnx": "1a", "net.data": "2b"}.items():
        (archive.folder / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    assert archive.client().post("net", json=[[1] * 64]).json() == [[3] * 64]


@pytest.mark.parametrize(
    "header",
    [
        lambda version: {"opsets": f'"" : {version}'},
        lambda version: {"opsets": f'"" : 17, "ai.onnx.ml" : {version}'},
        lambda version: {"ir_version": version},
    ],
)
def test_the_newest_version_that_check_names_is_the_newest_that_loads(archive, header):
    save(linear(**header(5000)), archive.folder / "net.onnx")
    failure = only_failure(archive)
    newest = failure.details["supported"]
    assert (failure.kind, failure.details["found"]) == ("version_mismatch", 5000)
    onnxruntime.InferenceSession(save(linear(**header(newest)), archive.folder / "net.onnx"))
    assert check(archive.folder).ok
    with pytest.raises(Exception, match="ONNXRuntimeError") as raised:
        onnxruntime.InferenceSession(linear(**header(newest + 1)).SerializeToString())
    assert diagnose(raised.value)[0].kind == "version_mismatch"


@pytest.mark.parametrize(
    ("inputs", "output", "keys", "words"),
    [
        ("string[n] x", "string[n]", TEXT, "takes x: string [any]"),
        ("seq(float[n]) x", "float[n]", "", "takes x: sequence"),
        ("float[n] x", "bfloat16[n]", "", "y: bfloat16"),
        ("float[n, 3] x", "float[n, 3]", IMAGE, "square images"),
        ("uint8[n, 3, h, w] x", "float[n, 3]", IMAGE, "in floats"),
        ("float[n, 3, h, w] x, float[n] z", "float[n, 3]", IMAGE, "one batch"),
        ("float[n, 3, h, w] x", "int64[n]", IMAGE, "needs a tensor of floats"),
        ("float[n, 299, 299, 3] x", "float[n, 3]", IMAGE, "Set `size: 299`"),
        ("float[n, 1, h, w] x", "float[n, 3]", IMAGE, "one value each"),
        ("int64[n, t] x, int64[n, t] language", "float[n, 3]", TEXT, "language: int64"),
        ("int64[n, 16] x", "float[n, 3]", TEXT, "Set `max_length: 16`"),
        ("float[n] x", "float[n]", "dtype: float16", "Remove `dtype`"),
        ("float[n] x", "float[n]", "optimize: true", "Remove `optimize`"),
    ],
)
def test_a_graph_that_its_entry_cannot_call_is_refused(archive, inputs, output, keys, words):
    save(graph(f"({inputs}) => ({output} y) {{ y = Identity(x) }}"), archive.folder / "net.onnx")
    archive.write("tokenizer.json", tokenizer_json())
    failure = only_failure(archive, keys)
    assert (failure.kind, words in str(failure)) == ("config_invalid", True), failure
    assert entry_of(archive.client(), "net")["state"] == "failed"


def test_a_custom_operator_is_named(archive):
    text = "(float[n] x) => (float[n] y) { y = acme.Blur(x) }"
    save(graph(text, '"" : 17, "acme" : 1'), archive.folder / "net.onnx")
    failure = only_failure(archive)
    assert (failure.kind, "acme::Blur" in failure.message) == ("dependency_missing", True)


@pytest.mark.parametrize(
    ("dtype", "body", "kind"),
    [
        ("float", "y = Blur(x)", "dependency_missing"),
        ("float", "y = com.microsoft.Blur(x)", "dependency_missing"),
        ("float", "y = Add(x, absent)", "artifact_format"),
        ("float", "y = Not(x)", "artifact_format"),
        ("float", "y = Cast <to = 7> (x)", "artifact_format"),
        ("uint16", "y = PRelu(x, x)", "artifact_format"),
        ("uint64", "y = PRelu(x, x)", "version_mismatch"),
    ],
)
def test_what_only_the_runtime_finds_is_named_at_the_load(archive, dtype, body, kind):
    text = f"({dtype}[n] x) => ({dtype}[n] y) {{ {body} }}"
    save(graph(text, '"" : 17, "com.microsoft" : 1'), archive.folder / "net.onnx")
    failure = failure_of(archive.client().post("net", json=[1]))
    assert (failure["kind"], failure["stage"]) == (kind, "load"), failure


@pytest.mark.parametrize(("device", "severity"), [("cuda", "error"), ("auto", "warning")])
def test_a_runtime_without_cuda_is_named_on_a_gpu_host(archive, gpus, monkeypatch, device, severity):
    gpus(1000)
    monkeypatch.setattr("loadbay.models.backends.onnx.runtime.has_gpus", lambda: True)
    monkeypatch.setattr("loadbay.models.backends.onnx.runtime.has_cuda", lambda: False)
    save(linear(), archive.folder / "net.onnx")
    archive.config(f"models: {{net: {{path: net.onnx, device: {device}}}}}")
    result = check(archive.folder)
    [failure] = [one for one in result.failures if one.model]
    assert (failure.kind, failure.severity) == ("device_unavailable", severity)
    assert "onnxruntime-gpu" in failure.hint
    assert result["plan"]["models"]["net"]["device"] == "cpu"


@pytest.mark.parametrize("data", [None, "net.data"])
def test_a_packed_archive_is_checked_and_planned_as_its_folder_is(archive, tmp_path, data):
    layers = "a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w)"
    weights = dict.fromkeys("uvw", noise(300, 300))
    save(
        graph(f"(float[n, 300] x) => (float[n, 300] y) {{ {layers} }}", **weights),
        archive.folder / "in/net.onnx",
        data,
    )
    result = check(pack(archive.folder, tmp_path / "store", "zoo", "zip-store"))
    assert result.ok, result.failures
    assert result["plan"]["models"]["net"]["bytes"] == pytest.approx(3 * 300 * 300 * 4, rel=0.01)


def test_check_imports_no_torch_and_names_a_missing_extra(archive):
    save(linear(), archive.folder / "net.onnx")
    code = f"""
import sys, loadbay
assert loadbay.check({str(archive.folder)!r}).ok and "torch" not in sys.modules
sys.modules["onnxruntime"] = None
print(*loadbay.check({str(archive.folder)!r}).failures)
"""
    assert "pip install 'loadbay[onnx]'" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_onnx_file_beside_torchscript_is_not_served_without_a_config(archive):
    archive.scaler("net.pt")
    save(linear(), archive.folder / "net.onnx")
    assert archive.client().post(json=[[1, 2]]).json() == [[2, 4]]


def test_a_class_that_opens_the_file_itself_is_not_held_to_the_backends_rules(archive):
    text = "(string[n] x) => (string[n] y) { y = acme.Blur(x) }"
    save(graph(text, '"" : 900, "acme" : 1', w=np.ones(2)), archive.folder / "net.onnx", "net.data")
    (archive.folder / "net.data").unlink()
    archive.classes("class Mine(Model):\n    def load(self): return lambda x: x + len(self.path.name)")
    archive.config("models: {net: {path: net.onnx, class: 'mine:Mine', optimize: true, dtype: float16}}")
    assert [failure for failure in check(archive.folder).failures if failure.model] == []
    assert archive.client().post("net", json=[1]).json() == [9]
