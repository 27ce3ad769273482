"""Spans from the real SDK and its OTLP/HTTP exporter, under each frontend."""

import uuid

import pytest

from tests.support.archives import eventually
from tests.support.own_server import serve_own
from tests.support.torchserve import serve
from tests.support.traced_zoo import write_zoo

pytest.importorskip("opentelemetry.sdk")

from tests.support.collector import attributes, collecting

PARENT = "00f067aa0ba902b7"
ERROR = 2


def send(server, model, word, flags="01"):
    """Gives the trace's id, which is the request's id too, and the reply."""
    trace_id = uuid.uuid4().hex
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "X-Request-ID": trace_id}
    return trace_id, server.post(model, data=word, headers=headers | server.authorization())


def tree(spans):
    """Each span's name, and its parent's."""
    names = {span.span_id: span.name for span in spans} | {bytes.fromhex(PARENT): "client"}
    return [(span.name, names[span.parent_span_id]) for span in spans]


def pipeline(name, peer):
    request = f"request {name}"
    return [(request, "client"), ("queue", request), ("batch", request), (f"call {peer}", "batch")]


def test_a_pipeline_and_an_isolated_model_form_one_trace_that_a_stop_sends(tmp_path):
    with collecting() as collector:
        # Nothing is sent before the stop.
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        with serve_own(write_zoo(tmp_path / "zoo"), tmp_path, env=env, key="k" * 32) as server:
            good, reply = send(server, "outer", "confidential")
            assert (reply.text, reply.headers["X-Request-ID"]) == ("confidential", good)
            streamed, reply = send(server, "near", "stream")
            assert (reply.text, reply.headers["X-Request-ID"]) == ("onetwo", streamed)
            assert send(server, "inner", "modules")[1].json() == []  # The fork server came first.
            apart, failed = send(server, "apart", "a")[0], send(server, "outer", "fail")[0]
            unsampled = send(server, "outer", "a", flags="00")[0]
            eventually(lambda: f"[inner request={good}]: printed confidential" in server.log())
            assert not collector.bodies
    spans = collector.trace(good)
    assert tree(spans) == pipeline("outer", "inner")
    assert attributes(spans[0])["loadbay.request.id"] == good
    assert not any(span.status.code for span in spans)
    assert tree(collector.trace(apart)) == pipeline("apart", "near")
    errors = [(span.status.code, attributes(span).get("error.type")) for span in collector.trace(failed)]
    failure = (ERROR, "InferenceFailure")
    assert errors == [failure, (0, None), failure, (ERROR, "KeyError")]
    assert not collector.trace(unsampled)
    sent = b"".join(collector.bodies)
    assert not [secret for secret in (b"confidential", b"private", b"k" * 32) if secret in sent]


@pytest.mark.long
def test_opentelemetry_is_not_imported_unless_it_is_asked_for(tmp_path):
    with serve_own(write_zoo(tmp_path / "zoo"), tmp_path) as server:
        assert send(server, "near", "modules")[1].json() == []


@pytest.mark.long
def test_torchserve_keeps_its_own_id_and_the_clients_comes_back_beside_it(tmp_path):
    with collecting() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        with serve(write_zoo(tmp_path / "zoo"), tmp_path, env=env) as server:
            server.wait_until_loaded()
            for model, word in [("near", "stream"), ("absent", "a"), ("near", "fail"), ("outer", "a")]:
                sent, reply = send(server, model, word)
                assert reply.headers["X-Client-Request-ID"] == sent != reply.headers["X-Request-ID"]
            eventually(lambda: len(collector.trace(sent)) == 4, 10)
            assert tree(collector.trace(sent)) == pipeline("outer", "inner")
            eventually(lambda: f"[inner request={sent}]: printed a" in server.log(), 10)
            made = server.post("near", data="b").headers["X-Request-ID"]
            eventually(lambda: f"[near request={made}]: read b" in server.log(), 10)
