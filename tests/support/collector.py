"""An OTLP/HTTP collector on a loopback port."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.bodies = f"http://127.0.0.1:{self.server_port}", []

    def trace(self, trace_id):
        """Its spans so far, in the order in which they began."""
        resources = [
            one for body in self.bodies for one in ExportTraceServiceRequest.FromString(body).resource_spans
        ]
        spans = [span for one in resources for scope in one.scope_spans for span in scope.spans]
        own = [span for span in spans if span.trace_id.hex() == trace_id]
        return sorted(own, key=lambda span: span.start_time_unix_nano)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}
