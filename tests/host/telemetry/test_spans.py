import pytest

from loadbay.host.telemetry.spans import Spans, wanted_exporters

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"OTEL_SERVICE_NAME": "mine", "OTEL_TRACES_EXPORTER": " "}, []),
        (ENDPOINT, ["otlp_proto_http"]),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, []),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, []),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, ["otlp_proto_grpc"]),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, ["console", "otlp_proto_http"]),
    ],
)
def test_the_standard_variables_choose_the_exporters(variables, wanted):
    assert wanted_exporters(variables) == wanted


def test_an_unknown_exporter_is_named_and_stops_nothing(monkeypatch, caplog):
    pytest.importorskip("opentelemetry.sdk")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otpl")
    Spans.begin("zoo/1.0")
    assert Spans.current is None
    assert "no exporter `otpl`" in caplog.text
