"""One mention of a failure in a log."""

from dataclasses import dataclass
from enum import IntEnum

from loadbay.failures.failure import Failure, Kind
from loadbay.failures.signatures import Priority, Signature


class Evidence(IntEnum):
    PRINTED = 0  # a line of output
    RAISED = 1  # an exception
    REPORTED = 2  # loadbay's own JSON


@dataclass(frozen=True)
class Occurrence:
    failure: Failure
    evidence: Evidence
    archive: str | None
    line: int
    signature: Signature | None = None
    reach: int = 0
    """For an error that may have been survived: how near the end of the log, in lines, it must be."""

    @property
    def is_doubtful(self) -> bool:
        return self.reach > 0

    @property
    def is_of_a_model(self) -> bool:
        """Whether it belongs to one of loadbay's models, and not to a whole archive."""
        return self.failure.model not in (None, self.archive)

    @property
    def is_death(self) -> bool:
        return self.is_symptom and self.failure.kind is Kind.CRASHED

    @property
    def is_symptom(self) -> bool:
        return self.signature is not None and self.signature.priority is Priority.SYMPTOM
