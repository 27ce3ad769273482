import gzip
import json
import time
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from loadbay.checks.explain.lines import BLOCK
from loadbay.cli import app
from loadbay.cli.server import torchserve
from loadbay.failures import Failure, Kind
from tests.support.torchserve import QUICK_START

HANDLER = """
import os
from ts.torch_handler.base_handler import BaseHandler

class Plain(BaseHandler):
    def initialize(self, context):
        {}
"""
DIED = "Load model failed: zoo, error: Worker died."


def explain(log):
    result = CliRunner().invoke(app, ["explain", "--json"], input=log)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["failures"]


def kinds(log):
    return [failure["kind"] for failure in explain(log)]


def traceback(error, function="initialize", file="handler.py"):
    frame = [f'  File "{file}", line 3, in {function}', '    check("CUDA out of memory")']
    return ["Traceback (most recent call last):", *frame, error]


def logged(lines, worker="9000-zoo"):
    return [f"2025-01-01T00:00:00,000 [INFO ] W-{worker}_1.0-stdout MODEL_LOG - {line}\n" for line in lines]


@pytest.mark.parametrize(
    ("body", "kind", "details"),
    [
        ("os.kill(os.getpid(), 9)", "crashed", {}),
        ("pass\nimport absent_package", "dependency_missing", {"module": "absent_package"}),
    ],
)
def test_real_restart_loop_is_explained_once(tmp_path, body, kind, details):
    archive = tmp_path / "store/zoo"
    (archive / "MAR-INF").mkdir(parents=True)
    (archive / "plain.py").write_text(HANDLER.format(body))
    model = {"modelName": "zoo", "modelVersion": "1.0", "handler": "plain.py"}
    (archive / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": model}))
    properties = {**QUICK_START, "default_workers_per_model": 2}
    with torchserve(archive, "zoo", tmp_path / "logs", properties=properties, env={}) as server:
        deadline = time.monotonic() + 120
        while server.log().count("Retry worker") < 2 and time.monotonic() < deadline:
            time.sleep(0.2)
        [failure] = explain(server.log())
    assert (failure["kind"], failure["model"]) == (kind, "zoo")
    assert details.items() <= failure["details"].items()


@pytest.mark.parametrize(
    ("properties", "env", "words"),
    [
        ({"number_of_gpu": "two"}, {}, "`two`"),
        ({"models": '{"zoo": {'}, {}, "`models` as JSON"),
        ({}, {"CUDA_VISIBLE_DEVICES": "GPU-abc"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_real_frontend_that_does_not_start_is_explained(tmp_path, properties, env, words):
    with torchserve(
        tmp_path / "a.mar", "zoo", tmp_path, properties=QUICK_START | properties, env=env
    ) as server:
        server.process.wait(120)
        [failure] = explain(server.log())
    assert (failure["kind"], words in failure["hint"]) == ("config_invalid", True)


@pytest.mark.parametrize(
    "dress",
    [
        "{}\n",
        "{}\r\n",
        "serve-1  | {}\n",
        "[pod/a/b] 2025-01-01T00:00:00.123456789Z {}\n",
        "\x1b[31m{}\x1b[0m\n",
    ],
)
def test_interleaved_workers_are_followed_apart(dress):
    first = logged(traceback("FileNotFoundError: a.pt"))
    second = logged(traceback("KeyError: 'size'"), "9001-other")
    lines = [*chain(*zip(first, second, strict=True)), *logged([DIED])] * 3
    found = explain(("\ufeff" + "".join(dress.format(line.rstrip()) for line in lines)).encode())
    assert [(one["kind"], one["model"], one["details"]["count"]) for one in found] == [
        ("artifact_missing", "zoo", 3),
        ("unknown", "other", 3),
    ]


def test_traceback_behind_another_loggers_prefix_is_read():
    lines = traceback("FileNotFoundError: a.pt")
    assert kinds("".join(f"ERROR 04-22 02:06:4{n} [w.py:7] {line}\n" for n, line in enumerate(lines))) == [
        "artifact_missing"
    ]


def test_rank_that_failed_comes_before_the_peer_that_lost_it():
    log = "[rank0]: RuntimeError: Connection closed by peer\n[rank1]: RuntimeError: CUDA out of memory.\n"
    assert [(one["kind"], one["rank"]) for one in explain(log)] == [("device_memory", 1)]


def test_loadbays_report_replaces_its_traceback():
    failure = Failure(Kind.TIMEOUT, "Too slow.", model="ocr", stage="load")
    lines = ["loadbay: ocr failed at its load", *(f"  {line}" for line in traceback("MemoryError"))]
    assert kinds("".join(logged(lines))) == ["host_memory"]
    report = f"loadbay: failure {json.dumps(failure.to_dict())}"
    assert explain("".join(logged([*lines, report]))) == [failure.to_dict() | {"details": {"count": 1}}]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["loadbay: ocr failed on a request", *(f"  {line}" for line in traceback("MemoryError", "run"))],
        traceback("FileNotFoundError: a.jpg", "predict", "/venv/ts/service.py"),
        ["df: /root/.triton: No such file or directory", "a.py:1: UserWarning: Found no NVIDIA driver"],
        ["4 GPUs are available", "No GPU found, so using the CPU", 'loadbay: failure {"kind": "cras'],
    ],
)
def test_log_without_a_load_failure_gives_none(lines):
    assert explain("".join(logged(lines))) == []


@settings(max_examples=20)
@given(st.integers(-60, 60), st.sampled_from(["x ", "fine " * 9 + "\n"]), st.integers(1, 4))
def test_failure_is_found_wherever_a_block_ends(offset, filler, blocks):
    before = filler * ((blocks * BLOCK + offset) // len(filler))
    [failure] = explain(
        f"{before}CUDA out of memory. Tried to allocate 2.00 GiB {filler * (3 * BLOCK // len(filler))}"
    )
    assert failure["kind"] == "device_memory"


@given(st.binary(max_size=300))
def test_any_bytes_before_a_failure_are_passed_over(noise):
    assert "disk_full" in kinds(noise + b"\nOSError: [Errno 28] No space left on device\n")


def test_absent_log_is_an_error_that_names_it(tmp_path):
    result = CliRunner().invoke(app, ["explain", str(tmp_path / "gone.log")])
    assert result.exit_code == 1
    assert "gone.log" in result.output


LOG = "OSError: [Errno 28] No space left on device\n"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        *((LOG.encode(encoding), "UTF-16") for encoding in ("utf-16", "utf-16-le", "utf-16-be")),
        (gzip.compress(LOG.encode(), mtime=0), "compressed"),
    ],
)
def test_log_that_is_not_utf8_text_is_an_error_that_says_why(log, cause):
    result = CliRunner().invoke(app, ["explain"], input=log)
    assert result.exit_code == 1
    assert cause in result.output


def frontend(message):
    return f"2025-01-01T00:00:00,000 [DEBUG] W-9000-zoo_1.0 org.pytorch.serve.wlm.WorkerThread - {message}\n"


def state_change(old, new):
    return frontend(f"W-9000-zoo_1.0 State change WORKER_{old} -> WORKER_{new}")


NO_ANSWER = frontend("Backend worker error") + (
    "org.pytorch.serve.wlm.WorkerInitializationException: Backend worker did not respond in given time\n"
    "\tat org.pytorch.serve.wlm.WorkerThread.run(WorkerThread.java:206) [model-server.jar:?]\n"
)
LOADED = state_change("STARTED", "MODEL_LOADED")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ([NO_ANSWER], ["timeout"]),
        ([NO_ANSWER, state_change("STARTED", "STOPPED"), LOADED], ["timeout"]),
        ([LOADED, state_change("MODEL_LOADED", "STOPPED"), NO_ANSWER], ["timeout"]),
        ([LOADED, *logged(["fine"] * 5000), NO_ANSWER], []),
        ([NO_ANSWER, state_change("MODEL_LOADED", "STOPPED")], []),
    ],
)
def test_worker_that_had_loaded_did_not_time_out_in_its_load(log, expected):
    assert kinds("".join(log)) == expected


def test_torchserves_line_before_a_requests_traceback_is_no_load_failure():
    lines = traceback("RuntimeError: CUDA error: an illegal memory access", "predict", "/venv/ts/service.py")
    assert kinds("".join(logged(["CUDA out of memory", *lines]))) == []


def serving_fault(kind, severity="warning"):
    failure = Failure(kind, "It harmed the worker.", severity=severity, stage="inference", model="ocr")
    return logged([f"loadbay: failure {json.dumps(failure.to_dict())}"])


def worker_death(was):
    frontend = (
        "2025-01-01T00:00:00,000 [INFO ] W-9000-zoo_1.0 org.pytorch.serve.wlm.WorkerThread - {}\n".format
    )
    return [
        frontend(f"W-9000-zoo_1.0 State change WORKER_STARTED -> {was}"),
        *logged(["Fatal Python error: Segmentation fault"]),
        frontend("Worker died."),
        frontend(f"W-9000-zoo_1.0 State change {was} -> WORKER_STOPPED"),
    ]


@pytest.mark.parametrize("severity", ["warning", "error"])
@pytest.mark.parametrize("kind", [Kind.CRASHED, Kind.TIMEOUT, Kind.CONFIG_INVALID, Kind.DEVICE_UNAVAILABLE])
def test_a_fault_while_serving_is_named_with_its_model(kind, severity):
    for before in ([], worker_death("WORKER_MODEL_LOADED")):
        [found] = explain("".join([*before, *serving_fault(kind, severity) * 2]))
        assert (found["model"], found["kind"], found["stage"]) == ("ocr", kind, "inference")
        assert found["details"]["count"] == 2


def test_a_fault_while_serving_explains_a_death_but_hides_no_failed_load():
    assert kinds("".join([f"{DIED}\n", *serving_fault(Kind.CRASHED)])) == ["crashed"]
    assert len(kinds("".join([f"{DIED}\n", *serving_fault(Kind.CONFIG_INVALID)]))) == 2
    failed_load = logged(traceback("ZeroDivisionError: division by zero"))
    assert kinds("".join([*failed_load, *serving_fault(Kind.CRASHED)])) == ["unknown", "crashed"]
