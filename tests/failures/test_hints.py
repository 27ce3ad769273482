import io
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadbay
from loadbay.checks.explain import explain_log
from loadbay.engine.crash.crash_report import child_death
from loadbay.failures import diagnose, recognise

TOO_NEW = "cannot import name 'is_tf_available' from 'transformers.utils'"


def explain(*lines):
    return explain_log(io.StringIO("\n".join(lines)))


def traceback(error, file="handler.py", function="initialize", source="f()"):
    return [
        "Traceback (most recent call last):",
        f'  File "{file}", line 3, in {function}',
        f"    {source}",
        error,
    ]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("No module named 'cv2'", "opencv-python-headless"),
        ("No module named 'torch_scatter'", "torch_scatter"),
        ("No module named 'transformers.models.qwen3'", "transformers"),
        ("packages that were not found in your environment: einops. Run `pip install einops`", "einops"),
        (
            "BertTokenizer requires the SentencePiece library but it was not found in your environment",
            "SentencePiece",
        ),
        ("No package metadata was found for bitsandbytes", "bitsandbytes"),
        ("tokenizers>=0.14,<0.15 is required for a normal functioning of this module", "tokenizers"),
        ("cannot import name 'X' from 'scipy.linalg' (/v/site-packages/scipy/linalg/__init__.py)", "scipy"),
        ("/v/site-packages/mmcv/_ext.cpython-38.so: undefined symbol: _ZN2at", "mmcv"),
        ("libsndfile.so.1: cannot open shared object file: No such file or directory", "libsndfile.so.1"),
        ("libcudart.so.11.0: cannot open shared object file", "libcudart.so.11.0"),
        ("[Errno 2] No such file or directory: 'weights/net'", "weights/net"),
        ("[Errno 13] Permission denied: '/.cache'", "/.cache"),
        ("The provided filename /models/a.pt does not exist", "/models/a.pt"),
        ("Error no file named model.safetensors found in directory /opt/ml/model.", "/opt/ml/model"),
        ("a/b does not appear to have a file named config.json. See 'https://x/a/b'", "a/b"),
        ("Model not found at: resnet-18.mar", "resnet-18.mar"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB (GPU 3; 8.00 GiB total capacity)", "GPU 3"),
        ("Failed to bind to address: http://127.0.0.1:8081", "8081"),
        ("1 validation error for DeepSpeedInferenceConfig\ntp.size\n  extra fields", "tp.size"),
        ("HTTPSConnectionPool(host='example.org', port=443): Max retries exceeded with url", "example.org"),
        ("Cannot access gated repo for url https://huggingface.co/a/b-7B/resolve/main/x.json", "a/b-7B"),
        ("size mismatch for fc.weight: copying a param with shape torch.Size([5])", "fc.weight"),
    ],
)
def test_hint_names_what_the_text_names(text, name):
    assert f"`{name}`" in recognise(text).hint


def test_no_hint_sends_the_reader_to_the_cause_for_a_name():
    sources = {path: path.read_text() for path in Path(loadbay.__file__).parent.rglob("*.py")}
    vague = re.compile(r"(that|what|which)\W+the\W+(cause|error|message)\W+names")
    assert [path.name for path, source in sources.items() if vague.search(source)] == []


def test_package_with_an_underscore_is_not_taken_for_a_part_of_another():
    assert recognise("No module named 'torch_scatter'").kind == "dependency_missing"
    assert recognise("No module named 'torch.scatter'").kind == "version_mismatch"


def test_last_frame_names_the_caller_in_a_log_and_in_an_exception():
    file = "/venv/site-packages/peft/model.py"
    with pytest.raises(ImportError) as raised:
        exec(compile(f"raise ImportError({TOO_NEW!r})", file, "exec"))
    for [failure] in (diagnose(raised.value), explain(*traceback(f"ImportError: {TOO_NEW}", file))):
        assert "`transformers` is too new for `peft`" in failure.hint


def test_expired_certificate_is_not_blamed_on_a_token():
    hint = recognise(
        "Max retries exceeded with url: /a (CERTIFICATE_VERIFY_FAILED: certificate has expired)"
    ).hint
    assert ("certificate" in hint, "HF_TOKEN" in hint) == (True, False)


def test_illegal_instruction_is_blamed_on_the_cpu_unless_the_gpu_met_it():
    deaths = [
        recognise("Illegal instruction (core dumped)"),
        child_death(-4, "", "load"),
        child_death(1, "Fatal Python error: Illegal instruction\n", "load"),
    ]
    assert all("this CPU lacks" in failure.hint for failure in deaths)
    assert "CPU" not in recognise("CUDA error: an illegal instruction was encountered").hint


@given(st.text("{}0a./ !:", max_size=30))
def test_braces_in_a_name_stay_text(name):
    assert recognise(f"No such file or directory: 'x{{{name}}}'").hint.count("`x{") == 1


@pytest.mark.parametrize(
    "lines",
    [
        ["WARN text_generation_launcher: libcudart.so.12: cannot open shared object file"],
        ['{"level":"WARN","message":"Found no NVIDIA driver"}'],
        ["triton-1 | W0502 22:17:28.840321 1 a.cc:236] CUDA driver version is insufficient"],
        ["2024-01-01 00:00:00 [W:onnxruntime:Default, a.cc:1] Failed to create CUDAExecutionProvider."],
        ["2024-01-01: E a/cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE"],
        ["a.py:1: UserWarning: ", "A100 with sm_80 is not compatible with the current PyTorch installation."],
        ["'Max retries exceeded with url: /a' thrown while requesting HEAD https://example.org/a"],
        [f"WARNING 04-22 [a.py:7] {line}" for line in traceback("ModuleNotFoundError: No module named 'a'")],
        traceback(
            "ModuleNotFoundError: No module named 'nvgpu'", "ts/metrics/system_metrics.py", "collect_all"
        ),
    ],
)
def test_warning_is_no_failure_and_hides_none(lines):
    assert explain(*lines) == []
    assert [failure.kind for failure in explain(*lines, "OSError: No space left on device")] == ["disk_full"]


def test_torchserves_frames_name_an_exception_whose_text_does_not():
    error = 'java.lang.NumberFormatException: For input string: "4 "'
    assert explain(error, "\tat org.pytorch.serve.http.HttpRequestHandler.read(A.java:1)") == []
    [failure] = explain(error, "\tat org.pytorch.serve.util.ConfigManager.getIntProperty(A.java:1)")
    assert (failure.kind, failure.cause) == ("config_invalid", error)


@pytest.mark.parametrize(
    ("error", "file", "function", "source", "kind"),
    [
        (
            "KeyError: 'new'",
            "auto/configuration_auto.py",
            "__getitem__",
            "raise KeyError(key)",
            "version_mismatch",
        ),
        ("KeyError: 'net'", "demo.py", "load", "net.load_state_dict(saved['net'])", "artifact_format"),
        ("EOFError", "torch/serialization.py", "_load", "n = pickle_module.load(f)", "artifact_corrupt"),
        ("AssertionError", "linear.py", "load", "assert a.shape == loaded_weight.shape", "weights_mismatch"),
        ("TypeError: no", "/v/site-packages/a/b.py", "<module>", "class A(B):", "version_mismatch"),
        ("TypeError: no", "handler.py", "initialize", "class A(B):", "unknown"),
        ("MemoryError", "/v/site-packages/a/b.py", "__setstate__", "f()", "host_memory"),
    ],
)
def test_error_whose_text_says_nothing_is_named_by_the_line_that_raised_it(
    error, file, function, source, kind
):
    assert [failure.kind for failure in explain(*traceback(error, file, function, source))] == [kind]


def test_raised_exception_is_named_by_its_line_too():
    with pytest.raises(KeyError) as raised:
        {}["net"].load_state_dict()
    assert diagnose(raised.value)[0].kind == "artifact_format"
