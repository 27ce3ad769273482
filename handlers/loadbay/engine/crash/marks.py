"""What a host remembers of a model: that it killed a worker, may have, or harmed the one it ran in."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import orjson
from pydantic import BaseModel

from loadbay.checks.model_id import mark_name, model_id
from loadbay.config import ModelSpec
from loadbay.failures import Failure
from loadbay.files.stamps import Stamp, stamp
from loadbay.host.state_dir import make_private, write_whole

_FORMAT = 1


class Suspicion(BaseModel, frozen=True):
    """A worker has died during this model's load, but something else may have killed it."""

    format: int = _FORMAT
    deaths: int = 0

    @property
    def needs_the_worker_alone(self) -> bool:
        """At first a suspect avoids only other suspects. After that, every load and request waits for it."""
        return self.deaths > 1


def mark_of(spec: ModelSpec) -> str:
    """The name of this model's marks. It is another once the model's entry or files change."""
    return mark_name(spec, model_id(spec))


class Marks:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._unwritten_harms: dict[str, Failure] = {}

    def crash_file(self, mark: str) -> Path:
        return self._state_dir / "crashed" / mark

    def crash(self, mark: str) -> Failure | None:
        """The failure of a model whose load has killed a worker."""
        if not (failure := _read_failure(self.crash_file(mark))):
            return None
        again = (
            f"It is tried again when its files or config change, or when you delete {self.crash_file(mark)}"
        )
        return replace(failure, hint=f"{failure.hint} {again}")

    def maybe_marked(self, specs: Iterable[ModelSpec]) -> Iterator[ModelSpec]:
        """Those that have the name of a marked model. No file of theirs is read."""
        names = set()
        for folder in ("crashed", "isolated"):
            with suppress(OSError):
                names |= {mark.rpartition("-")[0] for mark in os.listdir(self._state_dir / folder)}  # noqa: PTH208
        return (spec for spec in specs if spec.name[:100] in names)

    def blame(self, mark: str, failure: Failure) -> None:
        self._write("crashed", mark, _as_json(failure))
        self.clear_suspicion(mark)

    def harm_file(self, mark: str) -> Path:
        return self._state_dir / "isolated" / mark

    def harm(self, mark: str) -> Failure | None:
        """The last harm that this model did to the process that it ran in."""
        return self._unwritten_harms.get(mark) or _read_failure(self.harm_file(mark))

    def note_harm(self, mark: str, failure: Failure) -> None:
        try:
            self._write("isolated", mark, _as_json(failure))
        except OSError:
            self._unwritten_harms[mark] = failure

    def harms_stamp(self) -> Stamp | None:
        """Changes when any worker notes a harm, or a mark is deleted."""
        return stamp(self._state_dir / "isolated")

    def suspicion(self, mark: str) -> Suspicion | None:
        try:
            return Suspicion.model_validate_json((self._state_dir / "suspects" / mark).read_bytes())
        except (OSError, ValueError):
            return None

    def suspect(self, mark: str) -> None:
        deaths = (self.suspicion(mark) or Suspicion()).deaths + 1
        self._write("suspects", mark, Suspicion(deaths=deaths).model_dump_json().encode())

    def clear_suspicion(self, mark: str) -> None:
        with suppress(OSError):
            (self._state_dir / "suspects" / Path(mark).name).unlink()

    def _write(self, folder: str, mark: str, content: bytes) -> None:
        write_whole(make_private(self._state_dir, folder) / Path(mark).name, content)


def _as_json(failure: Failure) -> bytes:
    return orjson.dumps({"format": _FORMAT, "failure": failure.to_dict()})


def _read_failure(file: Path) -> Failure | None:
    try:
        return Failure.from_dict(orjson.loads(file.read_bytes())["failure"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
