"""Faster replacements for single operators, in TorchScript."""

from typing import Any

import torch

# They are compiled from text on first use, so an operator that torch lacks rules out only its own recipe.
ONEDNN_LINEAR = """
def kernel(x: Tensor, weight: Tensor, bias: Tensor):
    if x.numel() == 0 or x.size(-1) != weight.size(1):
        return torch.ops.aten.linear(x, weight, bias)
    rows = x.reshape(-1, weight.size(1)).contiguous()
    nothing: List[Optional[number]] = []
    if rows.size(0) > 48:
        y = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", nothing, "")
    else:
        columns = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", nothing, "")
        y = columns.t().contiguous().add_(bias)
    return y.view(x.size()[:-1] + [weight.size(0)])
"""
"""torch's `linear` calls MKL, which leaves AVX-512 unused on AMD's CPUs.

oneDNN's matrix product first repacks its second operand. With few rows, repacking the weight would be most of
the work, so the operands are swapped and the weight is read in place.
"""


def compiled(source: str) -> Any:
    """The graph of a kernel."""
    return torch.jit.CompilationUnit(source).kernel.graph
