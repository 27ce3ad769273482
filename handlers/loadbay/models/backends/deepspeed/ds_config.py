"""`ds_config`: the user's settings for DeepSpeed's `init_inference`."""

import os
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.formats.json_file import read_json

# From deepspeed/inference/config.py.
_ALIASES = {
    "kernel_inject": "replace_with_kernel_inject",
    "tp": "tensor_parallel",
    "tm": "triangular_masking",
    "max_tokens": "max_out_tokens",
    "min_tokens": "min_out_tokens",
    "ckpt_config": "checkpoint_config",
}
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["replace_with_kernel_inject", "enable_cuda_graph", "use_triton"], (bool,)),
    **dict.fromkeys(["triton_autotune", "triangular_masking", "keep_module_on_host"], (bool,)),
    **dict.fromkeys(["return_tuple", "set_empty_params", "transposed_mode"], (bool,)),
    **dict.fromkeys(["max_out_tokens", "min_out_tokens", "mp_size", "training_mp_size", "ep_size"], (int,)),
    **dict.fromkeys(["tensor_parallel", "zero", "quant", "checkpoint_config", "config"], (dict,)),
    **dict.fromkeys(["dtype", "replace_method", "save_mp_checkpoint_path", "moe_type"], (str,)),
    **{"moe": (bool, dict), "moe_experts": (list,)},
    **{"tensor_parallel.enabled": (bool,), "tensor_parallel.tp_size": (int,)},
    "tensor_parallel.tp_grain_size": (int,),
}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number above 0",
    dict: "a mapping",
    str: "text",
    list: "a list",
}
_HINTS_FOR_REFUSED_KEYS = {
    "checkpoint": "Give the model's `checkpoint` key that file instead.",
    "base_dir": "Put `base_dir` in checkpoints.json instead.",
    **dict.fromkeys(["injection_policy", "injection_dict"], "It needs Python classes, so use a `class`."),
    **dict.fromkeys(
        ["zero_optimization", "train_batch_size", "optimizer", "fp16", "bf16"],
        "This is a key for training. Remove it; the precision is set by `dtype`.",
    ),
}
_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["bfloat16", "bf16", "bfloat"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
}

Where = Callable[[str], str | None]


@dataclass(frozen=True)
class DsConfig:
    where: Where
    dtype: str | None = None
    engine_options: dict[str, Any] = field(default_factory=dict)
    """The settings that go to DeepSpeed as given: all but the dtype, kernel injection and the ranks."""
    failures: tuple[Failure, ...] = ()


def read_ds_config(spec: ModelSpec) -> DsConfig:
    """The valid settings are kept even when others are wrong, so that the remaining checks can run."""
    try:
        data, where = _source(spec)
    except LoadError as error:
        return DsConfig(lambda _: spec.where("ds_config"), spec.dtype, failures=error.failures)
    failures, valid, places = [], dict[str, Any](), dict[str, str | None]()
    for key, typed, value in _flattened(data):
        places[key] = where(typed)
        if problem := _problem(key, value, valid):
            hint = _HINTS_FOR_REFUSED_KEYS.get(key)
            failures.append(Failure(Kind.CONFIG_INVALID, problem, hint=hint, where=places[key]))
        else:
            valid[key] = value

    dtype = _dtype(valid.pop("dtype", ""))
    if dtype and spec.dtype and dtype != spec.dtype:
        message = f"`dtype` is {dtype} here, and {spec.dtype} at {spec.where('dtype')}."
        failures.append(Failure(Kind.CONFIG_INVALID, message, hint="Keep one.", where=places["dtype"]))
    ranks = spec.deployment.ranks
    for key in ("tensor_parallel.tp_size", "mp_size"):
        if (size := valid.pop(key, ranks)) != ranks:
            message = f"`{key}` is {size}, but a worker has {ranks} {'ranks' if ranks > 1 else 'rank'}."
            hint = f"Remove it, or set `parallelType: tp` and `torchrun: {{nproc-per-node: {size}}}`."
            failures.append(Failure(Kind.PARALLELISM, message, hint=hint, where=places[key]))
    if not valid.pop("tensor_parallel.enabled", True) and ranks > 1:
        message, place = f"Tensor parallelism is off, yet there are {ranks} ranks.", where("enabled")
        failures.append(Failure(Kind.PARALLELISM, message, hint="Remove `enabled`.", where=place))
    if grain := valid.pop("tensor_parallel.tp_grain_size", None):
        valid["tensor_parallel"] = {"tp_grain_size": grain}
    if valid.pop("replace_with_kernel_inject", False):
        failures.append(_kernel_injection_warning(places["replace_with_kernel_inject"]))
    return DsConfig(places.get, spec.dtype or dtype, valid, tuple(failures))


def _kernel_injection_warning(where: str | None) -> Failure:
    message = "The model is served without kernel injection, whose cache can mix two clients' text."
    hint = "Remove `replace_with_kernel_inject`. On several ranks, DeepSpeed's AutoTP splits the model."
    return Failure(Kind.CONFIG_INVALID, message, severity="warning", hint=hint, where=where)


def _source(spec: ModelSpec) -> tuple[dict[str, Any], Where]:
    if not isinstance(spec.ds_config, str):
        return spec.ds_config or {}, lambda key: spec.where("ds_config", key)
    if not os.path.lexists(spec.folder / spec.ds_config):
        message, hint = f"{spec.ds_config} does not exist.", "Add it to the archive, or correct its name."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=spec.where("ds_config")))
    file = read_json(spec.folder / spec.ds_config)
    return file.data, file.where


def _flattened(data: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each setting's full name, its key as typed, and its value. To DeepSpeed, "auto" means unset."""
    for typed, value in data.items():
        key = _ALIASES.get(typed, typed)
        if key == "tensor_parallel" and isinstance(value, dict):
            for inner, item in value.items():
                if item != "auto":
                    yield f"{key}.{inner}", str(inner), item
        elif key not in _TYPES or value not in (None, "auto"):
            yield key, typed, value


def _problem(key: str, value: Any, valid: dict[str, Any]) -> str | None:
    if key not in _TYPES:
        near = "" if key in _HINTS_FOR_REFUSED_KEYS else did_you_mean(key, _TYPES)
        near = " Did you mean `tensor_parallel.tp_size`?" if key == "tp_size" else near
        return f"`ds_config` cannot have `{key[:80]}`.{near}"
    if type(value) not in _TYPES[key] or (type(value) is int and value < 1):
        return f"`{key}` should be {_EXPECTED[_TYPES[key][0]]}, not {reprlib.repr(value)}."
    if key == "dtype" and not _dtype(value):
        return f"`dtype` should be float32, bfloat16 or float16, not {reprlib.repr(value)}."
    if valid.get(key, value) != value:
        return f"`{key}` is given under two names, with different values."
    return None


def _dtype(name: str) -> str | None:
    return _DTYPES.get(name.strip().lower().removeprefix("torch."))
