"""The combinations of versions that are known not to work."""

from collections.abc import Mapping
from dataclasses import dataclass

from loadbay.failures import Severity


@dataclass(frozen=True)
class Rule:
    versions: Mapping[str, str]
    """The rule holds when each of these is installed and in its range."""
    uses: str
    """The modules and features that a model must all use to be affected. With none, every model is."""
    symptom: str
    fix: str
    source: str
    severity: Severity = "error"
    absent: str | None = None
    """A package among `versions` whose absence is as bad as its range."""


_SERVE = "https://github.com/pytorch/serve"
_DEEPSPEED = "https://github.com/deepspeedai/DeepSpeed"
_TRANSFORMERS = "https://github.com/huggingface/transformers"
_IMPORT_UTILS = f"{_TRANSFORMERS}/blob/main/src/transformers/utils/import_utils.py"
_NEURON = "https://github.com/aws-neuron/aws-neuron-sdk/blob/master/src/helperscripts/n2-manifest.json"
# Each torch release with its torchvision.
_PARTNERS = {f"1.{n}": f"0.{n + 1}" for n in range(4, 14)} | {f"2.{n}": f"0.{n + 15}" for n in range(30)}

JAVA_RULES = (
    Rule(
        {"torchserve": ">=0.6.1", "java": "<11"},
        "",
        "TorchServe stops with NoSuchMethodError",
        "Install Java 17.",
        f"{_SERVE}/issues/473",
    ),
    Rule(
        {"torchserve": ">=0.6.1", "java": ">=11,<17"},
        "",
        "TorchServe is unsupported",
        "Install Java 17.",
        f"{_SERVE}/blob/master/docs/Troubleshooting.md",
        "warning",
    ),
)

RULES = (
    Rule(
        {"torchserve": "<0.8"},
        "",
        "a handler is not given its config",
        "Install torchserve>=0.12.",
        f"{_SERVE}/blob/v0.8.0/ts/context.py",
    ),
    Rule(
        {"torchserve": ">=0.8,<0.8.2"},
        "get_ds_engine checkpoint",
        "`deepspeed.checkpoint` is ignored, and the model is left with meta tensors",
        "Install torchserve>=0.8.2.",
        f"{_SERVE}/issues/2569",
    ),
    Rule(
        {"torchserve": ">=0.6,<0.11.1", "setuptools": ">=70"},
        "",
        "BaseHandler cannot import `packaging` from pkg_resources",
        "Install torchserve>=0.11.1, or setuptools<70.",
        f"{_SERVE}/issues/3176",
    ),
    Rule(
        {"deepspeed": ">=0.9,<0.11.2", "pydantic": ">=2"},
        "deepspeed",
        "DeepSpeed's import fails on `FieldInfo.required`",
        "Install deepspeed>=0.11.2.",
        f"{_DEEPSPEED}/issues/3963",
    ),
    Rule(
        {"deepspeed": ">=0.7,<0.14.4", "torch": ">=2.4"},
        "deepspeed",
        "DeepSpeed imports a name that torch.distributed.elastic no longer has",
        "Install deepspeed>=0.14.4.",
        f"{_DEEPSPEED}/issues/5603",
    ),
    Rule(
        {"deepspeed": ">=0.5.7,<0.14.4", "numpy": ">=2"},
        "deepspeed",
        "DeepSpeed cannot import `BUFSIZE` from numpy",
        "Install deepspeed>=0.14.4, or numpy<2.",
        f"{_DEEPSPEED}/pull/5680",
    ),
    Rule(
        {"deepspeed": "==0.18.6", "torch": "<2.4", "python": ">=3.12"},
        "deepspeed",
        "DeepSpeed's import fails, since Dynamo is not supported",
        "Install deepspeed>=0.18.7.",
        f"{_DEEPSPEED}/pull/7875",
    ),
    Rule(
        {"transformers": ">=4.52", "torch": "<2.6"},
        "from_pretrained bin-weights",
        "`from_pretrained` refuses .bin weights",
        "Install torch>=2.6, or save the weights as safetensors.",
        f"{_TRANSFORMERS}/pull/37785",
    ),
    Rule(
        {"torch": "<2.6"},
        "llm bin-weights",
        "reading .bin weights can run code that is hidden in them",
        "Install torch>=2.6, or save the weights as safetensors.",
        f"{_TRANSFORMERS}/pull/37785",
    ),
    Rule(
        {"transformers": "<5"},
        "llm",
        "there is no table of the names under which a model's weights are saved",
        "Install transformers>=5.",
        f"{_TRANSFORMERS}/blob/main/src/transformers/conversion_mapping.py",
    ),
    *(
        Rule(
            {"transformers": releases, "torch": f"<{least}"},
            "transformers",
            "transformers acts as if torch were absent",
            f"Install torch>={least}, or an older transformers.",
            _IMPORT_UTILS,
        )
        for releases, least in {">=4.52,<5": "2.1", ">=5,<5.27": "2.2", ">=5.27": "2.6"}.items()
    ),
    Rule(
        {"transformers": ">=5", "accelerate": "<1.1"},
        "transformers device_map",
        "`from_pretrained` refuses a `device_map`",
        "Install accelerate>=1.1.",
        _IMPORT_UTILS,
        absent="accelerate",
    ),
    Rule(
        {"torch": "<2.3", "numpy": ">=2"},
        "numpy",
        "torch cannot convert arrays: `Numpy is not available`",
        "Install numpy<2, or torch>=2.3.",
        "https://github.com/pytorch/pytorch/issues/107302",
    ),
    *(
        Rule(
            {"torch": f"=={torch}.*", "torchvision": f"!={vision}.*"},
            "torchvision",
            "torchvision's operators do not load",
            f"Install torchvision=={vision}.*, of the same CPU or CUDA build as torch.",
            "https://github.com/pytorch/vision#installation",
        )
        for torch, vision in _PARTNERS.items()
    ),
    Rule(
        {"torch-neuron": "", "torch": ">=2"},
        "torch_neuron",
        "no Neuron build exists",
        "Install torch 1.13 for inf1.",
        _NEURON,
    ),
    Rule(
        {"torch-neuron": "", "python": ">=3.11"},
        "torch_neuron",
        "no Neuron build exists",
        "Use Python 3.10 for inf1.",
        _NEURON,
    ),
    Rule(
        {"torch-neuronx": "", "torch": ">=2.10"},
        "torch_neuronx",
        "no Neuron build exists",
        "Install the torch that torch-neuronx's version starts with.",
        _NEURON,
    ),
    *(
        Rule(
            {package: f"=={torch}.*", "torch": f"!={torch}.*,<{below}"},
            package.replace("-", "_"),
            "Neuron's library was built for another torch",
            f"Install torch=={torch}.*.",
            _NEURON,
        )
        for package, below in {"torch-neuron": "2", "torch-neuronx": "2.10"}.items()
        for torch in _PARTNERS
    ),
    Rule(
        {"torch": ">=2.13", "python": ">=3.14"},
        "torchscript",
        "torch calls TorchScript unsupported",
        "Use Python 3.13 or older.",
        "https://github.com/pytorch/pytorch/blob/main/torch/jit/_serialization.py",
        "warning",
    ),
)
