"""What a task declares about itself. Reading it imports neither the task's module nor torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskType:
    name: str
    import_string: str
    """Its subclass of `Task`, as `module:Class`."""
    keys: tuple[str, ...] = ()
    """The task keys of `ModelSpec` that it reads. Any other would do nothing, so it is refused."""
    new_keys: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """The keys that it adds, each with its type and its default. A default of `...` makes it required."""
    rules: Callable[[Any], Iterable[tuple[str, str]]] | None = None
    """Takes a `ModelSpec`, and yields each key that the task cannot honour, with a message that says why."""
    requires: Mapping[str, str] = field(default_factory=dict)
    """The modules that it imports, each with what to `pip install` for it."""
    backends: tuple[str, ...] = ("torchscript", "export", "onnx", "neuron")
    """The backends that can serve it, in addition to any that list it in their own `tasks`."""
    needs_tokenizer: bool = False
    takes_warmup_shapes: bool = False
    """`warmup` may describe tensors. Otherwise it can only name a sample file."""
    runs_users_code: bool = False
    """Its models are code. Each runs in a process of its own, unless its entry says otherwise."""
    init_lines: str = ""
    """What `loadbay init` writes below `path`, if that is more than the task's name."""
