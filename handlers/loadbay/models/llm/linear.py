"""Quicker forms of a linear layer's product, in float32 on a CPU. None copies the weight."""

import math
from functools import partial

import torch
from torch.nn import functional

from loadbay.host.processors import is_amd


def speed_up_linears(model: torch.nn.Module) -> None:
    # On AMD's CPUs, MKL multiplies a few rows on one thread, but shares a batch of products among all.
    threads = torch.get_num_threads() if is_amd() else 1
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            slices = math.gcd(threads, len(module.weight))
            forward = partial(_linear, weight=module.weight, bias=module.bias, slices=slices)
            module.forward = forward  # type: ignore[method-assign]


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _linear(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, slices: int
) -> torch.Tensor:
    """From four rows on, MKL is much quicker with the weight on the left. Fewer take it in `slices`."""
    width = hidden.size(-1)
    has_few_rows = hidden.numel() < 4 * width
    if has_few_rows and slices == 1:
        return functional.linear(hidden, weight, bias)
    columns = hidden.reshape(-1, width).t()
    if has_few_rows:
        product = torch.bmm(weight.unflatten(0, (slices, -1)), columns.expand(slices, -1, -1)).flatten(0, 1)
    else:
        product = torch.mm(weight, columns)
    output = product.t().contiguous()
    if bias is not None:
        output += bias
    return output.view(hidden.shape[:-1] + (weight.size(0),))  # noqa: RUF005  TorchScript cannot unpack.
