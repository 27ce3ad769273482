"""Runs float32 linear layers on a CPU with oneDNN, in place of MKL. The weights are not copied.

On an AMD EPYC, SmolLM2's layers take about half of MKL's time, for 1 to 256 tokens.
"""

from functools import partial

import torch


def speed_up_linears(model: torch.nn.Module) -> None:
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.forward = partial(_linear, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _linear(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if hidden.numel() == 0:  # An expert may get no token.
        return torch.nn.functional.linear(hidden, weight, bias)
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
    return output
