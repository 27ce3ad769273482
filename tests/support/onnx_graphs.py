"""Builds small ONNX files from ONNX's text syntax, and runs them in plain ONNX Runtime."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

LINEAR = "(float[n, 64] x) => (float[n, 64] y) { product = MatMul(x, w)  y = Add(product, b) }"


def graph(text, opsets='"" : 17', ir_version=8, **weights):
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> net {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(one), name) for name, one in weights.items()
    )
    return model


def linear(factor=2, **header):
    """Multiplies 64 numbers by `factor`, and adds 1."""
    return graph(LINEAR, **header, w=np.eye(64, dtype="float32") * factor, b=np.ones(64, "float32"))


def save(model, path, data=None):
    """`data` names a file for the weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        model, path, save_as_external_data=bool(data), location=data, size_threshold=0, convert_attribute=True
    )
    return path


def noise(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def run(path, feed):
    return onnxruntime.InferenceSession(path).run(None, feed)
