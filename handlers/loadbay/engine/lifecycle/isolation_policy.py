"""Which models run in processes of their own: those that ask to, and those that have had a fault.

A fault is a crash, a hang, a broken CUDA context, or a change to torch's defaults.
"""

from dataclasses import replace

from loadbay.config import ModelSpec
from loadbay.engine.crash.marks import Marks
from loadbay.failures import Failure
from loadbay.models.backends.registry import backend_for


def may_be_isolated(spec: ModelSpec) -> bool:
    return spec.isolate is not False and not backend_for(spec).isolation_obstacle(spec)


def is_to_be_isolated(spec: ModelSpec, fault: Failure | None) -> bool:
    return bool(spec.wants_process or fault) and may_be_isolated(spec)


def fault_warning(spec: ModelSpec, marks: Marks, mark: str) -> Failure | None:
    """The model's last fault, as a warning for its report."""
    fault, file = marks.fault(mark), marks.fault_file(mark)
    if not fault:
        return None
    if spec.wants_process:
        outcome = f"To clear this warning, delete {file}"
    elif may_be_isolated(spec):
        outcome = f"It runs in a process of its own until its files or entry change, or you delete {file}"
    else:
        reason = backend_for(spec).isolation_obstacle(spec) or "it has `isolate: false`"
        outcome = f"It stays in the worker, since {reason}. To clear this warning, delete {file}"
    hint = " ".join(filter(None, [fault.hint, outcome]))
    return replace(fault, severity="warning", model=spec.name, where=spec.where(), hint=hint)
