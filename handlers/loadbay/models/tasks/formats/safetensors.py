"""safetensors: several named tensors."""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from loadbay.answer import Answer
from loadbay.files.formats.safetensors import header_end
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.formats.output_names import named_outputs

_MAX_HEADER_BYTES = 1 << 20


def read(request: Request, sample: Any) -> dict[str, torch.Tensor]:
    if _MAX_HEADER_BYTES < header_end(request.body) <= len(request.body):
        raise BadRequest("The safetensors header is over 1 MiB. Send fewer tensors, or less metadata.")
    try:
        return dict(sorted(load(request.body).items()))
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise BadRequest(f"The body is not usable safetensors: {str(error)[:200]}") from None


def write(result: Any, request: Request, model: str) -> Answer:
    tensors = named_outputs(result)
    # safetensors refuses tensors that share memory, as a model's outputs may.
    own = torch.Tensor.contiguous if len(tensors) == 1 else lambda tensor: tensor.contiguous().clone()
    return Answer(save({name: own(tensor) for name, tensor in tensors.items()}), "application/x-safetensors")
