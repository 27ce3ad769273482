"""Config files and settings that a library refuses."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Signature

_config_invalid = partial(Signature, Kind.CONFIG_INVALID)

ROWS = (
    _config_invalid(
        "Invalid device string: 'cuda:None'",
        message="The handler built a CUDA device from a `gpu_id` of None.",
        hint="TorchServe gave the worker no GPU. Use the CPU when `gpu_id` is None. If it should have one, "
        "see `Number of GPUs` in the log, and `number_of_gpu`.",
        source="torch",
    ),
    _config_invalid(
        """
        trust_remote_code=True to
        contains custom code which must be executed
        """,
        message="The model comes with its own code, which is not allowed to run.",
        hint="If you have read and trust it, set `trust_remote_code`. A newer "
        "transformers may have the model built in.",
        source="transformers",
    ),
    _config_invalid(
        """
        Unrecognized model in
        Unrecognized model identifier in
        """,
        message="The folder has no config.json with a `model_type`.",
        hint="Point at the folder that holds the model's own config.json, and not its parent or an adapter, "
        "or add `model_type` to it. A recent model may need a newer transformers.",
        source="transformers",
    ),
    _config_invalid(
        "Unrecognized configuration class",
        message="The Auto class does not serve this kind of model.",
        hint="Use the Auto class or task that the model's card gives, or upgrade transformers.",
        source="transformers",
    ),
    _config_invalid(
        "config file at * is not a valid JSON file",
        message="A config file is not JSON.",
        hint="If {file} holds weights, pass its folder instead. Otherwise correct or download it again: it "
        "may be a Git LFS pointer or a web page.",
        source="transformers",
    ),
    _config_invalid(
        """
        provide an offload_folder
        need an offload_dir
        please pass along an offload_folder
        """,
        message="The model does not fit in memory, and has no folder to spill to.",
        hint="Use a smaller dtype or free some memory, or pass `offload_folder`.",
        source="accelerate, transformers",
    ),
    _config_invalid(
        """
        is not supported for * bit * models
        is not supported for quantized model
        You cannot cast a * model in a new dtype
        You can't move a model that has some modules offloaded
        """,
        message="A quantised or offloaded model cannot be moved or cast.",
        hint="Remove the call of `.to()`, `.cuda()` or `.half()`, and place it with `device_map`. If a "
        "library makes the call, upgrade transformers, accelerate and bitsandbytes together.",
        source="transformers, accelerate",
    ),
    _config_invalid(
        """
        does not support Flash Attention
        does not support an attention implementation
        Specified attn_implementation * is not supported
        """,
        message="The model does not have the attention that was asked for.",
        hint='Set `attn_implementation="eager"`, or upgrade transformers.',
        source="transformers",
    ),
    _config_invalid(
        """
        checkpoint type is not supported
        validation error for * Config
        for DeepSpeedInferenceConfig
        for DeepSpeedConfig
        for DeepSpeedZeroConfig
        Conflicting argument
        More elements * than buffer size
        Expected a string path to an existing deepspeed config
        When passing device_map as a string
        device_map provided does not give any device
        not compatible with * device_map
        Invalid device string
        device type at start of device string
        Unrecognized CachingAllocator option
        dtype provided as a str can only be
        is not a valid DtypeEnum
        If passing a string for device_map
        device_map does not contain the module
        doesn't have any device set
        is not recognized, available devices are
        map_location should be either None
        Cannot pass force_download=True
        Cannot use both user specified injection policy
        Injection policy layer * not valid
        Cuda graph is not supported for model parallelism
        enable_cuda_graph is not supported
        Unsupported TORCH_CUDA_ARCH_LIST entry
        Unsupported PYTORCH_ROCM_ARCH entry
        yaml.scanner.ScannerError
        yaml.parser.ParserError
        yaml.constructor.ConstructorError
        yaml.composer.ComposerError
        """,
        message="A config file or setting is not valid.",
        hint="Correct or remove {setting}. If it worked before, or comes from an example, the installed "
        "release may not know it.",
        source="DeepSpeed, transformers, accelerate, PyYAML, torch, TorchServe",
    ),
)
