"""One call of a pipeline, while it is being fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from loadbay.model import BadRequest

MAX_ANSWER_VALUES = 10_000_000


@dataclass
class Run:
    pipeline: Any
    """A shallow copy, whose steps may be replaced for this call."""
    inputs: Any
    parameters: dict[str, Any]
    max_length: int | None
    """The entry's `max_length`."""
    may_cut: bool
    was_cut: bool = False
    longest_sound: float | None = None
    """The limit in seconds, for a model that can take more than one window."""
    finish: Callable[[Any], Any] = lambda result: result

    @property
    def each_input(self) -> list[Any]:
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]

    def cut(self, lengths: str, key: str = "") -> None:
        """Note that an input is cut, or refuse it. `key` is the entry's key that would allow the cut."""
        if not self.may_cut:
            also = f", or set `{key}` in the model's entry" if key else ""
            raise BadRequest(f'{lengths} To have it cut, send "parameters": {{"truncation": true}}{also}.')
        self.was_cut = True


def refuse_over(count: float, most: int, what: str) -> None:
    if count > most:
        raise BadRequest(f"This request comes to {int(count):,} {what}, and the limit is {most:,}.")


def images_in(value: Any) -> list[Image]:
    values: list[Any] = []
    with_each(value, values.append)
    return [one for one in values if isinstance(one, Image)]


def with_each(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists and dicts, with all else changed. A list of floats counts as one value."""
    if isinstance(value, Mapping):
        return {name: with_each(one, change) for name, one in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float):
        return [with_each(one, change) for one in value]
    return change(value)
