"""The Python names of release 0.1.0. A later release may add names, and parameters that have a default."""

import inspect
import runpy

import pytest
from ts.torch_handler.base_handler import BaseHandler

import loadbay
import loadbay.testing
from loadbay import BadRequest, Failure, Model, MultiModelHandler, Request
from loadbay.testing import Client, Reply
from tests.release import fields
from tests.release.command import loadbay_command
from tests.support.archives import WARMUP

KINDS = """
    config_invalid version_mismatch dependency_missing artifact_missing artifact_corrupt artifact_format
    weights_mismatch meta_tensor host_memory device_memory device_unavailable parallelism disk_full
    permission_denied download_failed timeout crashed upstream_failed unknown
"""
SIGNATURES = [
    (loadbay.check, lambda path: ...),
    (Model.load, lambda self: ...),
    (Model.preprocess, lambda self, request: ...),
    (Model.inference, lambda self, inputs: ...),
    (Model.postprocess, lambda self, output: ...),
    (Model.predict, lambda self, requests: ...),
    (Request, lambda body=b"", headers=None, files=None: ...),
    (Failure.from_dict, lambda data: ...),
    (MultiModelHandler.initialize, lambda self, context: ...),
    (MultiModelHandler.handle, lambda self, data, context: ...),
    (Client, lambda folder: ...),
    (Client.get, lambda self, route, *, headers=None: ...),
    (Client.post, lambda self, route="", data=None, json=None, *, files=None, headers=None: ...),
    (Client.close, lambda self: ...),
    (Reply, lambda status_code, headers, content: ...),
]


def test_exported_names():
    assert set(loadbay.__all__) >= {"BadRequest", "Failure", "Model", "MultiModelHandler", "Request", "check"}
    assert set(loadbay.testing.__all__) >= {"Client", "Reply"}


@pytest.mark.parametrize(("function", "released"), SIGNATURES, ids=[f.__qualname__ for f, _ in SIGNATURES])
def test_signature(function, released):
    now, then = inspect.signature(function), inspect.signature(released).parameters
    for position, old in enumerate(then.values()):
        new = now.parameters[old.name]
        assert old.default in (old.empty, new.default)
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (new.kind, list(now.parameters).index(old.name)) == (old.kind, position)
    now.bind(**dict.fromkeys(then))  # Raises if a new parameter has no default.


def test_request():
    request = Request(b"[1]", {"X-Name": "a"}, {"field": b"b"})
    assert (request.body, request.text, request.json()) == (b"[1]", "[1]", [1])
    assert (request.headers["x-name"], request.files["field"]) == ("a", b"b")
    with pytest.raises(BadRequest):
        Request(b"{").json()


@pytest.mark.parametrize("kind", KINDS.split())
def test_failure(kind):
    given = {"severity": "warning", "stage": "warmup", "model": "net", "rank": 1, "hint": "Fix it."}
    given |= {"retryable": True, "where": "net.pt", "details": {"count": 2}, "cause": "OSError"}
    failure = Failure(kind, "It broke.", **given)
    expected = {"kind": kind, "message": "It broke.", **given}
    assert {name: getattr(failure, name) for name in fields.FAILURE} == expected
    assert failure.to_dict().items() >= expected.items()
    assert Failure.from_dict(expected) == failure
    assert (failure.kind.name, failure.kind.value, str(failure.kind)) == (kind.upper(), kind, kind)


def test_failure_defaults():
    defaults = {"severity": "error", "stage": "check", "rank": 0, "retryable": False, "details": {}}
    defaults |= dict.fromkeys(["model", "hint", "where", "cause"])
    assert Failure(kind="unknown", message="It broke.").to_dict().items() >= defaults.items()


def test_result_of_check(archive):
    archive.scaler("net.pt")
    archive.config("models: {net: {path: net.pt}}")
    assert (passed := loadbay.check(str(archive.folder))) and passed.ok is True
    archive.config("models: {net: {path: net.pt}, gone: {path: gone.pt}}")
    result = loadbay.check(archive.folder)
    assert not result and result.ok is False
    assert isinstance(result.failures[0], Failure)
    assert result["plan"] == result.plan.to_dict()
    fields.assert_check_result(result.to_dict(), "net")


def test_a_class_through_the_client(archive):
    archive.scaler("net.pt", factor=2)
    archive.classes("""
        class Chain(Model):
            def load(self):
                return super().load()

            def preprocess(self, request):
                return super().preprocess(Request(self.uses["net"].predict([request])[0]))

            def inference(self, inputs):
                return super().inference(inputs)

            def postprocess(self, output):
                members = [self.path.name, self.device.type, self.options, self.module.weight.tolist()]
                return [super().postprocess(output), *members]
    """)
    archive.config(f"""
        models:
          net: {{path: net.pt, warmup: {WARMUP}}}
          chain: {{path: net.pt, class: "mine:Chain", uses: net, load: lazy, device: cpu, options: {{a: 1}}}}
    """)
    with Client(archive.folder) as client:
        reply = client.post("chain", json=[[1, 2]])
    assert isinstance(reply, Reply)
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, "application/json"), reply.text
    assert reply.json() == [[[4, 8]], "net.pt", "cpu", {"a": 1}, [[2, 0], [0, 2]]]
    assert reply.text.encode() == reply.content


def test_multi_handler():
    path = loadbay_command("handler").strip()
    assert path.endswith("/multi_handler.py")
    assert issubclass(runpy.run_path(path)["MultiHandler"], MultiModelHandler)
    assert issubclass(MultiModelHandler, BaseHandler)
