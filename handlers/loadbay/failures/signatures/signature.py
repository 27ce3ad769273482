"""`Signature`, one row of the table of known errors."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum

from loadbay.failures.failure import Kind


class Priority(IntEnum):
    """How surely a text names the cause. A higher priority wins, whatever the order of the table."""

    SYMPTOM = 0  # the result of another fault, such as a worker's death
    GENERAL = 1  # a broad error, which programs often catch and survive
    SPECIFIC = 2


@dataclass(frozen=True, eq=False)
class Signature:
    """One family of error texts. `phrases` has one per line.

    `message` and `hint` may use what the phrases capture, and the placeholders in `names.SUBJECTS`.
    """

    kind: Kind
    phrases: str
    message: str
    hint: str
    source: str  # the libraries that print these texts
    _: KW_ONLY
    priority: Priority = Priority.SPECIFIC
    looks_general: bool = False  # a general row matches this symptom too, so it is tried before those
    retryable: bool = False
    details: Mapping[str, str] = field(default_factory=dict)

    @property
    def lines(self) -> list[str]:
        return [line.strip() for line in self.phrases.strip().splitlines()]
