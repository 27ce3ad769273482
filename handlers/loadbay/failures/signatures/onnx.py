"""ONNX Runtime's errors as it loads a model. Those that other libraries share are with their subjects."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Signature

_signature = partial(Signature, source="ONNX Runtime")

ROWS = (
    _signature(
        Kind.CONFIG_INVALID,
        "you are required to explicitly set the providers parameter",
        message="This ONNX Runtime needs its providers to be listed.",
        hint='Pass `providers=["CPUExecutionProvider"]`, or CUDA\'s, to InferenceSession, or upgrade '
        "onnxruntime.",
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        Asked to use CUDAExecutionProvider * but the available execution providers are
        CUDA execution provider is not enabled in this build
        """,
        message="This ONNX Runtime was built without CUDA.",
        hint="Uninstall onnxruntime, and then install onnxruntime-gpu alone.",
        source="Optimum, ONNX Runtime",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        ONNX Runtime only guarantees support for models stamped with official released
        Current official support for domain * is till opset
        """,
        message="The model has a newer opset than this ONNX Runtime reads.",
        hint="Upgrade onnxruntime, or export the model with a lower `opset_version`.",
    ),
    _signature(
        Kind.DEPENDENCY_MISSING,
        """
        Fatal error * is not a registered function/op
        No Op registered for * with domain_version
        """,
        message="The model uses an operator that this ONNX Runtime does not know.",
        hint="Upgrade onnxruntime, export the model with standard operators, or register their library in "
        "your own `class`.",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        NOT_IMPLEMENTED * Could not find an implementation for
        NOT_IMPLEMENTED * Failed to find kernel for
        """,
        message="ONNX Runtime has no kernel for one of the model's operators, in its type and opset, on this "
        "device.",
        hint="Export the model in float32 or with another `opset_version`, or upgrade onnxruntime.",
    ),
    _signature(
        Kind.ARTIFACT_MISSING,
        """
        External data path does not exist
        ONNXRuntimeError * NO_SUCHFILE
        """,
        message="The model's file, or a file of its external data, does not exist.",
        hint="Keep the files of external data beside the model, under the names that they were saved with.",
    ),
    _signature(
        Kind.ARTIFACT_CORRUPT,
        """
        External initializer * are out of bounds or can not be read in full
        No graph was found in the protobuf
        Missing opset in the model
        """,
        message="The model's file, or a file of its external data, is truncated or damaged.",
        hint="Copy or export the files again, and compare their sizes with the originals'.",
    ),
    _signature(
        Kind.ARTIFACT_FORMAT,
        "External data path * escapes model directory",
        message="The model's external data is outside its folder.",
        hint="Put the files of external data beside the model, as files and not as links.",
    ),
    _signature(
        Kind.ARTIFACT_FORMAT,
        """
        ONNXRuntimeError * INVALID_GRAPH
        This is an invalid model
        Invalid model. Node input * is not a graph input
        Type Error: Type * does not match expected type
        Type Error: Type parameter * bound to different types
        ShapeInferenceError
        TypeInferenceError
        """,
        message="The ONNX graph is not valid.",
        hint="Export it again. onnx.checker.check_model(path, full_check=True) shows the same fault.",
        source="ONNX Runtime, onnx",
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        Failed to create CUDAExecutionProvider
        Failed to load library * libonnxruntime_providers_cuda
        """,
        message="ONNX Runtime could not start its CUDAExecutionProvider.",
        hint="Install the CUDA and cuDNN releases that onnxruntime-gpu was built for, or set `device: cpu`.",
    ),
)
