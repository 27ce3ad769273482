"""Undoes a side effect of importing TorchServe's `BaseHandler`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def matmul_precision_kept() -> Iterator[None]:
    """On Ampere and later, the import turns on TF32, which cuts float32 products to three digits."""
    # If a user's handler has imported it first, the earlier setting is lost, so torch's default is used.
    already_imported = "ts.torch_handler.base_handler" in sys.modules
    try:
        before = "highest" if already_imported else torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set through `fp32_precision`, which this function cannot express.
        before = None
    yield
    if before and torch.cuda.is_available():
        torch.set_float32_matmul_precision(before)
