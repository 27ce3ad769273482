"""Tells when an error has left this process unable to use CUDA."""

import torch

from loadbay.failures import Failure, Kind, summary


def cuda_context_failure() -> Failure | None:
    """After a device-side assert or an illegal access, every CUDA call fails until the process exits."""
    try:
        for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_reserved(gpu):  # To ask another would create a context on it.
                torch.cuda.synchronize(gpu)
    except RuntimeError as error:
        message = "A CUDA error during a request broke the context, so its process was restarted."
        hint = "Most often an index is out of range. Check ids in `preprocess`, or try the input on the CPU."
        return Failure(Kind.DEVICE_UNAVAILABLE, message, stage="inference", hint=hint, cause=summary(error))
    return None
