"""TorchServe's gRPC API, compiled from the .proto files in its own jar, and `ModelInfer` by Triton's stub."""

import json
import zipfile
from contextlib import contextmanager
from importlib.resources import files
from queue import SimpleQueue

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc
from tritonclient.grpc import service_pb2, service_pb2_grpc

PACKAGE = "org.pytorch.serve.grpc"


class GrpcClient:
    """Each prediction takes its keyword arguments as the request's fields."""

    def __init__(self, server, folder, archive="zoo"):
        with zipfile.ZipFile(files("ts") / "frontend" / "model-server.jar") as jar:
            jar.extractall(folder, [name for name in jar.namelist() if name.endswith(".proto")])
        compiled = folder / "grpc.bin"
        options = [f"-I{folder}", "--include_imports", f"-o{compiled}"]
        assert protoc.main(["protoc", *options, "inference.proto", "management.proto"]) == 0
        described = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes())
        self._messages, self._server, self._archive = (
            message_factory.GetMessages(described.file),
            server,
            archive,
        )

    def predict(self, metadata=(), seconds=60, **fields):
        with grpc.insecure_channel(self._server.grpc) as channel:
            return self._method(channel.unary_unary, "Predictions")(
                self._request(fields), seconds, metadata
            ).prediction

    def stream(self, seconds=60, **fields):
        with grpc.insecure_channel(self._server.grpc) as channel:
            for reply in self._method(channel.unary_stream, "StreamPredictions")(
                self._request(fields), seconds
            ):
                yield reply.prediction

    def sequence(self, *, stays_open, seconds=60, **fields):
        """`StreamPredictions2` with one request. Its side closes at once, unless it `stays_open`."""
        (requests := SimpleQueue()).put(self._request(fields, sequence_id="one"))
        if not stays_open:
            requests.put(None)
        with grpc.insecure_channel(self._server.grpc) as channel:
            try:
                for reply in self._method(channel.stream_stream, "StreamPredictions2")(
                    iter(requests.get, None), seconds
                ):
                    yield reply.prediction
            finally:
                requests.put(None)

    def ping(self):
        with grpc.insecure_channel(self._server.grpc) as channel:
            return channel.unary_unary(f"/{PACKAGE}.inference.InferenceAPIsService/Ping")(b"", 60)

    def describe(self):
        request = self._messages[f"{PACKAGE}.management.DescribeModelRequest"]
        read = self._messages[f"{PACKAGE}.management.ManagementResponse"].FromString
        with grpc.insecure_channel(f"127.0.0.1:{self._server.ports.grpc_management}") as channel:
            method = f"/{PACKAGE}.management.ManagementAPIsService/DescribeModel"
            call = channel.unary_unary(method, request.SerializeToString, read)
            return call(request(model_name=self._archive, customized=True), 60).msg

    def _request(self, fields, **more):
        request = self._messages[f"{PACKAGE}.inference.PredictionsRequest"]
        return request(model_name=self._archive, input=fields, **more).SerializeToString()

    def _method(self, kind, name):
        read = self._messages[f"{PACKAGE}.inference.PredictionResponse"].FromString
        return kind(f"/{PACKAGE}.inference.InferenceAPIsService/{name}", response_deserializer=read)


def predictions(server, folder, archive="zoo"):
    return GrpcClient(server, folder, archive).predict


class TorchServesPackage(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, proceed, details, request):
        method = details.method.replace("/inference.", "/org.pytorch.serve.grpc.openinference.")
        return proceed(details._replace(method=method), request)


@contextmanager
def tritons_stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(grpc.intercept_channel(channel, TorchServesPackage()))


def floats(*values):
    return {"name": "x", "datatype": "FP32", "shape": [1, len(values)], "contents": {"fp32_contents": values}}


def texts(name, *values):
    return {"name": name, "datatype": "BYTES", "shape": [len(values)], "contents": {"bytes_contents": values}}


def infer(server, model, *inputs, seconds=30, **more):
    named = [*inputs, texts("model", model.encode())] if model else inputs
    with tritons_stub(server) as stub:
        return stub.ModelInfer(
            service_pb2.ModelInferRequest(model_name="zoo", id="7", inputs=named, **more), seconds
        )


def read_bytes(reply):
    [output] = reply.outputs
    return output.name, [json.loads(one) for one in output.contents.bytes_contents]
