"""NumPy's .npy. The header is checked against the body before anything is allocated."""

from io import BytesIO
from math import prod
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy_format

from loadbay.answer import Answer
from loadbay.failures import listed
from loadbay.model import BadRequest, Request
from loadbay.models.tasks.formats.output_names import named_outputs


def read(request: Request, sample: Any) -> torch.Tensor:
    stream = BytesIO(request.body)
    try:
        major, _ = npy_format.read_magic(stream)
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if dtype.kind not in "biufc":
            held = "Python objects" if dtype.hasobject else f"{dtype.name} values"
            raise BadRequest(f"The .npy holds {held}. Send an array of numbers.")
        present = len(request.body) - stream.tell()
        if min(shape, default=0) < 0 or prod(shape) * dtype.itemsize != present:
            raise BadRequest(f"The .npy claims {dtype.name} {list(shape)}, but has {present} bytes of data.")
        view = np.frombuffer(request.body, dtype, offset=stream.tell())
        view = view.reshape(shape, order="F" if fortran_order else "C")
        # The one copy: a module may write to its input, and the body is read-only.
        return torch.from_numpy(np.array(view, dtype.newbyteorder("="), order="C"))
    except (ValueError, TypeError, IndexError, SyntaxError, TokenError, RecursionError) as error:
        raise BadRequest(f"The body is not a usable .npy: {str(error)[:200]}") from None


def write(result: Any, request: Request, model: str) -> Answer:
    tensors = named_outputs(result)
    if len(tensors) > 1:
        raise BadRequest(
            f"An .npy holds one tensor, but the model returns {listed(tensors)}. Ask in safetensors or JSON."
        )
    [tensor] = tensors.values()
    array = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous().numpy()
    header = BytesIO()
    npy_format.write_array_header_1_0(header, npy_format.header_data_from_array_1_0(array))
    return Answer(b"".join([header.getvalue(), array.reshape(-1).data]), "application/x-npy")
