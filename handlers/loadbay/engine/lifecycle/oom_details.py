"""Adds to a `device_memory` failure what only the worker knows: the device's totals, and who holds it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import torch

from loadbay.engine.lifecycle.revision import Revision
from loadbay.failures import Failure, Kind, human_bytes, listed
from loadbay.failures.request_errors import InferenceFailure

_FRAGMENTED = "In the config, that is `loadbay: {allocator: {expandable_segments: true}}`."


def ran_out(failure: Failure) -> bool:
    """Whether torch ran out of a device's memory. A backend with a runtime of its own has its own rules."""
    return failure.kind is Kind.DEVICE_MEMORY and "runtime" not in failure.details


def with_holders(failure: Failure, device: torch.device, revisions: Iterable[Revision]) -> Failure:
    if not ran_out(failure) or failure.rank:  # What another rank holds is not known here.
        return failure
    if named := re.search(r"\bGPU (\d{1,2})\b", failure.cause or ""):  # A class may use any GPU.
        device = torch.device("cuda", int(named[1]))
    if device.type != "cuda":
        return failure
    sizes: Counter[str] = Counter()
    for revision in revisions:
        sizes[revision.spec.name] += revision.holds.get(device, 0)
    held = dict((+sizes).most_common())
    message, hint = failure.message, failure.hint
    if held:
        holders = listed([f"{name} ({human_bytes(size)})" for name, size in held.items()], 5)
        message += f" Of this worker's models, {device} holds {holders}."
    if failure.details.get("fragmented") and "expandable_segments" in (hint or ""):
        hint = f"{hint} {_FRAGMENTED}"
    details = {**_totals(device), **failure.details, "device": str(device), "held_bytes": held}
    return replace(failure, message=message, hint=hint, details=details)


def naming_holders(
    error: InferenceFailure, revision: Revision, open_revisions: Callable[[], Collection[Revision]]
) -> InferenceFailure:
    """Adds to a request's out-of-memory error which models hold the device."""
    if not error.failures:
        return error
    held = open_revisions()
    failures = [with_holders(one, revision.device, held) for one in error.failures]
    named = InferenceFailure(f"{revision.spec.name}: {' '.join(one.message for one in failures)}", failures)
    named.status = error.status
    return named


def _totals(gpu: torch.device) -> dict[str, int]:
    """For an error that gives no numbers, such as cuBLAS's. A device may be too full even to answer."""
    with suppress(RuntimeError, AssertionError):  # the latter from a torch without CUDA
        free, total = torch.cuda.mem_get_info(gpu)
        return {"free_bytes": free, "reserved_bytes": torch.cuda.memory_reserved(gpu), "total_bytes": total}
    return {}
