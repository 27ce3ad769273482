"""`Failure`, its kinds, and the exception that carries one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from enum import Enum
from typing import Any, Literal

from loadbay.failures.wording import printable, without_secrets

Severity = Literal["error", "warning"]
Stage = Literal["check", "load", "warmup", "inference"]


class Kind(str, Enum):
    """The public list of failure kinds. It may grow; a name never changes."""

    CONFIG_INVALID = "config_invalid"
    VERSION_MISMATCH = "version_mismatch"
    DEPENDENCY_MISSING = "dependency_missing"
    ARTIFACT_MISSING = "artifact_missing"
    ARTIFACT_CORRUPT = "artifact_corrupt"
    ARTIFACT_FORMAT = "artifact_format"
    WEIGHTS_MISMATCH = "weights_mismatch"
    META_TENSOR = "meta_tensor"
    HOST_MEMORY = "host_memory"
    DEVICE_MEMORY = "device_memory"
    DEVICE_UNAVAILABLE = "device_unavailable"
    PARALLELISM = "parallelism"
    DISK_FULL = "disk_full"
    PERMISSION_DENIED = "permission_denied"
    DOWNLOAD_FAILED = "download_failed"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    UPSTREAM_FAILED = "upstream_failed"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Failure:
    """One problem: what it is, where, its numbers, and the fix."""

    kind: Kind
    message: str
    _: KW_ONLY
    severity: Severity = "error"
    stage: Stage = "check"
    model: str | None = None
    rank: int = 0
    hint: str | None = None
    retryable: bool = False
    where: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    cause: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", Kind(self.kind))
        # File names and exception texts can hold lone surrogates, which JSON cannot. loadbay's own messages
        # name a URL by `shown`, but a class's exception or a log may quote one whole.
        for name in ("message", "model", "hint", "where", "cause"):
            if text := getattr(self, name):
                encodable = text.encode(errors="backslashreplace").decode()
                object.__setattr__(self, name, without_secrets(encodable))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return asdict(self) | {"kind": self.kind.value}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Failure":
        """Read the JSON form, ignoring fields that a later release added."""
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    def __str__(self) -> str:
        heading = "  ".join(filter(None, [self.where, self.severity, self.kind.value, self.model]))
        lines = filter(None, [heading, self.message, self.hint, self.cause and f"Cause: {self.cause}"])
        return "\n  ".join(map(printable, lines))


class LoadError(Exception):
    """Raised where the code already knows which failures it has met."""

    def __init__(self, *failures: Failure) -> None:
        super().__init__(" ".join(failure.message for failure in failures))
        self.failures = failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.failures


def errors(failures: Iterable[Failure]) -> list[Failure]:
    """The failures that are more than warnings."""
    return [failure for failure in failures if failure.severity == "error"]


def by_model(failures: Iterable[Failure]) -> dict[str | None, list[Failure]]:
    """Group failures by their model's name. A name that has none gives an empty list."""
    grouped = defaultdict(list)
    for failure in failures:
        grouped[failure.model].append(failure)
    return grouped
