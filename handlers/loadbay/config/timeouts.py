"""The two times after which a frontend kills a silent worker, and those that follow from them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    response: float = 120
    startup: float = 120

    @property
    def call(self) -> float:
        """The default of a model's `timeout`."""
        return self.response - self._margin

    @property
    def batch(self) -> float:
        """The deadline for a batch whose answers can only be sent together."""
        return self.response - self._margin / 2

    @property
    def load(self) -> float:
        """For how long requests wait for a load."""
        return self.response / 4

    @property
    def _margin(self) -> float:
        return min(4, self.response / 6)
