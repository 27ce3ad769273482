"""Which package registers the operators that a model's file calls."""

import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.files.formats.file_faults import fault

# The look-behind follows the literal so that `re` can scan for the literal.
_CALL = rb"ops\.(?<![\w.]ops\.)(\w+)\.(\w+)\("
_CLASS = rb"__torch__\.torch\.classes\.(\w+)\.(\w+)"
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*"')

_TORCH = re.compile(
    r"_?(aten|prims?|quantized\w*|quantization|sparse|mkl|mkldnn\w*|onednn|\w*prepack\w*|xnnpack|vulkan|metal"
    r"|cuda|c10d\w*|dist_\w+|profiler|static_runtime|rnn|nnapi|caffe2|onnx|inductor|symm_mem|fsdp|dtensor"
    r"|higher_order|export|_backends__)"
)
# By namespace, the modules whose import registers it. Any one of them will do.
_PROVIDERS = {
    "image": ("torchvision",),
    "video_reader": ("torchvision",),
    "neuron": ("torch_neuronx", "torch_neuron"),
    "tensorrt": ("torch_tensorrt",),
    "fbgemm": ("fbgemm_gpu",),
    "torch_ipex": ("intel_extension_for_pytorch",),
    "ipex": ("intel_extension_for_pytorch",),
    "ipex_prepack": ("intel_extension_for_pytorch",),
    "pyg": ("pyg_lib",),
    **{name: (name,) for name in ("torchvision", "torchaudio", "torchtext", "torchao", "xformers")},
    **{name: (name,) for name in ("torch_scatter", "torch_sparse", "torch_cluster", "torch_spline_conv")},
}


def foreign_operators(sources: Iterable[bytes]) -> dict[str, str]:
    """For each namespace that torch itself does not register, one operator: `torchvision::nms`."""
    found: dict[str, str] = {}
    for source in sources:
        for pattern in (_CALL, _CLASS):
            if re.search(pattern, source):
                for space, name in re.findall(pattern, _STRING.sub(b"", source)):
                    found.setdefault(space.decode(), f"{space.decode()}::{name.decode()}")
    return only_foreign(found)


def only_foreign(operators: Mapping[str, str]) -> dict[str, str]:
    return {space: op for space, op in operators.items() if providers(space) or not _TORCH.fullmatch(space)}


def providers(namespace: str) -> tuple[str, ...]:
    return _PROVIDERS.get(namespace, ())


def installed_provider(namespace: str) -> str | None:
    return next((module for module in providers(namespace) if find_spec(module)), None)


def installed_providers(namespaces: Iterable[str]) -> list[str]:
    return list(filter(None, map(installed_provider, namespaces)))


def unregistered(spec: ModelSpec, operators: Mapping[str, str]) -> Iterator[Failure]:
    """The operators of the model's file that no installed package is known to register."""
    for space, operator in operators.items():
        if providers(space) and not installed_provider(space):
            package = " or ".join(providers(space))
            message = f"{spec.path} calls {operator}, from {package}, which is not installed."
            hint = f"Install the {package} that was built for this torch, in the server's environment."
            yield fault(spec, Kind.DEPENDENCY_MISSING, message, hint, operator=operator)
        elif not providers(space) and not spec.class_:
            message = f"{spec.path} calls {operator}, which is not one of torch's own operators."
            hint = (
                "Give the model a `class` whose module imports its package or calls torch.ops.load_library."
            )
            yield fault(spec, Kind.DEPENDENCY_MISSING, message, hint, operator=operator)
