"""Builds a model without its weights, and without changing anything that another thread would see."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loadbay.host.private import using_private
from loadbay.models.llm.imports import import_transformers, importing


class DefaultDtype(TorchFunctionMode):
    """Gives new tensors the type that `torch.set_default_dtype` would, but on the calling thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_float32 = isinstance(result, torch.Tensor) and result.dtype is torch.float32
        if not is_float32 or func is torch.Tensor.float or _decides_dtype([*args, *kwargs.values()]):
            return result
        return result.to(self._dtype)


def _decides_dtype(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_decides_dtype, argument))
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point()
    return isinstance(argument, torch.dtype)


def meta_model(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The model with every tensor on the meta device, a setting that torch keeps for each thread."""
    auto_model = import_transformers().AutoModelForCausalLM
    with importing, torch.device("meta"), DefaultDtype(dtype):
        # Given a `dtype`, transformers would make it the default of the whole process while it builds.
        model = auto_model.from_config(deepcopy(config), dtype=None, trust_remote_code=False)
    model.tie_weights()
    return model


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """The weights stay on meta. Buffers that no shard holds, such as rotary frequencies, are computed."""
    model = meta_model(config, dtype)
    model.config.dtype = dtype
    # Some releases of transformers choose SDPA for these models, which silently leaves out the cap.
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None) is not None:
        model.set_attn_implementation("eager")
    compute_buffers(model)
    width = model.get_input_embeddings().weight.shape[-1]
    for buffer in model.buffers():
        # A table of position embeddings is added to the hidden states, so it must have their type.
        if buffer.is_floating_point() and buffer.dim() > 1 and buffer.shape[-1] == width:
            buffer.data = buffer.data.to(dtype)
    return model.eval()


def compute_buffers(module: torch.nn.Module, owner: Any = None, *, saved_too: bool = False) -> bool:
    """Compute the unsaved buffers in and below a module, and say whether there were any.

    `from_pretrained` does this through `initialize_weights`, which patches torch.nn.init for every thread.
    """
    if isinstance(module, import_transformers().PreTrainedModel):
        owner = module
    in_children = [compute_buffers(child, owner, saved_too=saved_too) for child in module.children()]
    buffers = dict(module.named_buffers(recurse=False))
    unsaved = buffers.keys() - (module.state_dict().keys() if buffers and not saved_too else set())
    for name in unsaved:
        setattr(module, name, torch.zeros_like(buffers[name], device="cpu"))
    found = bool(unsaved) or any(in_children)  # Some models fill a layer's buffer from its parent.
    if found:
        with torch.no_grad(), using_private("transformers", "PreTrainedModel._init_weights"):
            owner._init_weights(module)
    return found
