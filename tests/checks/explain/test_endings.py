"""A log that ends in an error is never passed over, and a healthy one gives nothing."""

import errno
import io
import json
import os
import socket

import pytest

from loadbay.checks.explain import explain_log
from loadbay.checks.explain.lines import BLOCK
from loadbay.failures import Failure, Kind, diagnose

ERROR = "ZeroDivisionError: the gauge has no scale"
WORKER = "2025-01-01T00:00:00,000 [INFO ] W-9000-zoo_1.0-stdout MODEL_LOG - "
FRONTEND = "2025-01-01T00:00:00,000 [DEBUG] W-9000-zoo_1.0 org.pytorch.serve.wlm.WorkerThread - "
LOADED = f"{FRONTEND}W-9000-zoo_1.0 State change WORKER_STARTED -> WORKER_MODEL_LOADED"


def explain(*lines):
    return explain_log(io.StringIO("\n".join(lines)))


def kinds(*lines):
    return [failure.kind for failure in explain(*lines)]


def traceback(error=ERROR, function="build", file="app.py", source="f()"):
    frame = f'  File "{file}", line 3, in {function}'
    return ["Traceback (most recent call last):", frame, f"    {source}", error]


def behind(prefix, lines):
    return [prefix + line for line in lines]


FORMS = {
    "whole": traceback(),
    "lone": [ERROR],
    "no header": traceback()[1:],
    "no indentation": [line.strip() for line in traceback()],
    "indented": behind("        ", traceback()),
    "quoted": behind("> ", traceback()),
    "in backticks": ["`" + "\n".join(traceback()) + "`"],
    "header in a sentence": ["It then says this: " + "\n".join(traceback())],
    "pytest": ["app.py:3: in build", "    f()", f"E   {ERROR}"],
    "on one line": [" ".join(traceback())],
    "repr": [repr("\n".join(traceback()))],
    "in a sentence": [f"worker 3 gave up after {ERROR}"],
    "notebook": ["ZeroDivisionError    Traceback (most recent call last)", "----> 1 f()", "", ERROR],
    "rich": ["╭── Traceback (most recent call last) ──╮", "│ app.py:3 in build │", "╰──╯", ERROR],
    "compose": behind("web-1  | ", traceback()),
    "containerd": behind("2025-01-01T00:00:00.1Z stderr F ", traceback()),
    "journal": behind("Jan 01 00:00:00 box python[71]: ", traceback()),
    "growing prefix": [f"(pid={10**n}) {line}" for n, line in enumerate(traceback())],
    "docker's JSON": [json.dumps({"log": f"{line}\n", "time": "2025-01-01 00:00"}) for line in traceback()],
    "JSON record": [json.dumps({"level": "error", "msg": "It stopped", "exc_info": "\n".join(traceback())})],
    "indented JSON": [json.dumps({"exception": "\n".join(traceback())}, indent=2)],
    "Lambda": [json.dumps({"errorMessage": "the gauge has no scale", "errorType": "ZeroDivisionError"})],
    "wrapped": [
        *traceback(),
        "The above exception was the direct cause of the following exception:",
        *traceback("RuntimeError: It stopped"),
    ],
    "Java": ["java.lang.IllegalStateException: It stopped", "\tat a.B.c(B.java:1)", f"Caused by: {ERROR}"],
    "then a death": [*behind(WORKER, [ERROR]), f"{FRONTEND}Worker died.", *["idle"] * 2000],
}


@pytest.mark.parametrize("lines", FORMS.values(), ids=FORMS)
def test_unknown_exception_is_shown_in_any_form(lines):
    [failure] = explain("Starting", *lines, "Shutting down")
    assert failure.kind == "unknown"
    assert failure.cause.startswith(ERROR)


@pytest.mark.parametrize(
    "line",
    [
        "2025-01-01 00:00:00 ERROR the gauge has no scale",
        "fatal: the gauge has no scale",
        "F0101 00:00:00.000000 7 a.cc:1] the gauge has no scale",
        "thread 'main' panicked at a.rs:1: the gauge has no scale",
        "Could not start, since the gauge has no scale",
        '{"level": "error", "message": "the gauge has no scale"}',
        "2025-01-01T00:00:00,000 [ERROR] main org.pytorch.serve.ModelServer - the gauge has no scale",
    ],
)
def test_unknown_line_is_shown_only_at_the_end(line):
    [failure] = explain("Starting", line, "bye")
    assert (failure.kind, "the gauge has no scale" in failure.cause) == ("unknown", True)
    assert explain(line, *["working"] * 100) == []


def test_native_reason_comes_before_the_abort():
    lines = ["terminate called after throwing an instance of 'Gauge'", "  what():  no scale", "Aborted"]
    reason, death = explain(*lines)
    assert (reason.kind, "no scale" in reason.cause, death.kind) == ("unknown", True, "crashed")


def test_traceback_that_is_cut_before_its_error_says_so():
    [failure] = explain(*traceback()[:-1])
    assert (failure.kind, "cut off" in failure.message, "app.py" in failure.cause) == ("unknown", True, True)


@pytest.mark.parametrize("offset", [-120, -40, 40])
def test_end_of_a_long_log_is_read(offset):
    assert kinds("\n".rjust(40, ".") * ((4 * BLOCK + offset) // 40), ERROR, *["bye"] * 20) == ["unknown"]


def test_unknown_last_error_is_not_hidden_by_an_earlier_known_one():
    assert kinds("ModuleNotFoundError: No module named 'a'", *traceback()) == [
        "dependency_missing",
        "unknown",
    ]


@pytest.mark.parametrize(
    "lines",
    [
        [*traceback(), "INFO:     Application startup complete."],
        [*traceback(), *["working"] * 2000],
        [*behind(WORKER, traceback()), LOADED],
        [LOADED, *behind(WORKER, [ERROR, "ERROR it went wrong"])],
        ["Invoking custom service failed.", *traceback(function="predict")],
        ["Exception ignored in: <function A.__del__>", *traceback(function="__del__")],
        ["loadbay: ocr could not be tuned", *behind("  ", traceback())],
        traceback("KeyboardInterrupt"),
        traceback(function="run_asgi"),
        [f"{FRONTEND}Shutting down", "java.lang.InterruptedException: null"],
        [json.dumps({"level": "warning", "message": "Skipped", "exc_info": "\n".join(traceback())})],
        [json.dumps({"level": "info", "message": "Answered", "error": None})],
        ["Mean squared error: 0.25", "last error: None", "12 passed, 0 failed", "log level: ERROR"],
        ["Could not find a config, using the defaults", 'INFO: "GET /error HTTP/1.1" 404 Not Found'],
    ],
)
def test_error_that_the_program_survived_gives_nothing(lines):
    assert explain(*lines) == []


@pytest.mark.parametrize("prefix", ["", WORKER])
def test_isolated_models_are_read_apart_and_named(prefix):
    first = behind(f"{prefix}[ocr]: ", traceback("FileNotFoundError: a.pt", "load"))
    second = behind(f"{prefix}[my-net.v2]: ", traceback(function="load"))
    found = explain(LOADED, *(line for pair in zip(first, second, strict=True) for line in pair))
    assert [(one.model, one.kind) for one in found] == [("ocr", "artifact_missing"), ("my-net.v2", "unknown")]


def test_report_replaces_only_its_own_models_traceback():
    lines = [f"{WORKER}[{name}]: {line}" for name in "ab" for line in traceback(function="initialize")]
    report = json.dumps(Failure(Kind.TIMEOUT, "Slow.", model="a").to_dict())
    found = explain(*lines, f"{WORKER}loadbay: failure {report}")
    assert [(one.model, one.kind) for one in found] == [("b", "unknown"), ("a", "timeout")]


@pytest.mark.parametrize(
    ("number", "kind", "retryable"),
    [
        (errno.ENOSPC, "disk_full", True),
        (errno.EDQUOT, "disk_full", True),
        (errno.EPERM, "permission_denied", False),
        (errno.EROFS, "permission_denied", False),
        (errno.EMFILE, "host_memory", True),
        (errno.ESTALE, "artifact_missing", True),
        (errno.ELOOP, "artifact_missing", False),
        (errno.EIO, "artifact_corrupt", True),
        (errno.ECONNREFUSED, "download_failed", True),
        (errno.ENETUNREACH, "download_failed", True),
    ],
)
def test_errno_is_named_when_raised_wrapped_or_logged(number, kind, retryable):
    error, wrapper = OSError(number, os.strerror(number)), RuntimeError("It stopped")
    wrapper.__cause__ = error
    native = f"Error: {os.strerror(number)} (os error {number})"
    for [failure] in (diagnose(error), diagnose(wrapper), explain(native)):
        assert (failure.kind, failure.retryable) == (kind, retryable)


def test_failed_lookup_of_a_name_is_not_taken_for_the_errno_of_its_number():
    assert diagnose(socket.gaierror(-2, "Name or service not known"))[0].kind == "download_failed"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("KeyError: 'getpwuid(): uid not found: 1000'", "USER"),
        ("OSError: No username set in the environment", "USER"),
        ("RuntimeError: Could not determine home directory.", "HOME at"),
        ("PermissionError: [Errno 13] Permission denied: '/.cache'", "home"),
        ("OSError: [Errno 30] Read-only file system: '/home/sbx_user1051'", "home"),
        ("FileNotFoundError: [Errno 2] No usable temporary directory found in ['/tmp']", "TMPDIR"),
    ],
)
def test_container_without_a_home_or_a_user_is_told_so(error, words):
    [failure] = explain(error)
    assert (failure.kind, words in f"{failure.message} {failure.hint}") == ("permission_denied", True)


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (["start.sh: line 3: torchserve: command not found"], "dependency_missing"),
        (["python: can't open file 'app.py': [Errno 2] No such file or directory"], "artifact_missing"),
        (["RuntimeError: Please install the gauge extra"], "dependency_missing"),
        (["ValueError: Checkpoint runs/best does not exist"], "artifact_missing"),
        (["ValueError: Unsupported file format: .bin"], "artifact_format"),
        (["ValueError: precision must be one of 16, 32"], "config_invalid"),
        (["RuntimeError: This model requires a GPU"], "device_unavailable"),
        (["ValueError: Shapes (3, 4) and (3, 5) are incompatible"], "weights_mismatch"),
        (["TimeoutError: the lock is held"], "timeout"),
        (traceback("NameError: name 'a' is not defined", file="/v/site-packages/a/b.py"), "version_mismatch"),
        (traceback("AssertionError", source="assert os.path.isfile(path)"), "artifact_missing"),
    ],
)
def test_error_with_no_signature_is_named_by_a_general_rule(lines, kind):
    assert kinds(*lines) == [kind]


def test_worker_does_not_act_on_a_guess():
    assert diagnose(ValueError("precision must be one of 16, 32"))[0].kind == "unknown"


def test_line_before_a_cut_traceback_speaks_for_it():
    [failure] = explain("Error while loading: the file a.pt does not exist", *traceback()[:-1])
    assert failure.kind == "artifact_missing"


def test_message_without_its_exception_is_shown_unless_it_is_advice():
    assert kinds("the gauge doesn't have a scale") == ["unknown"]
    assert kinds("The mask cannot be inferred, so you may observe unexpected behavior.") == []
