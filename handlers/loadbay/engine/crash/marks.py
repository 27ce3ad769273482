"""What a host remembers of a model: that its load killed a worker, that it may have, or its last fault."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import orjson

from loadbay.checks.model_id import mark_name, model_id
from loadbay.config import ModelSpec
from loadbay.failures import Failure
from loadbay.files.stamps import Stamp, stamp
from loadbay.host.state_dir import make_private, write_whole
from loadbay.host.telemetry.failure_log import log_failures


def mark_of(spec: ModelSpec) -> str:
    """The name of this model's marks. It changes with the model's entry and files."""
    return mark_name(spec, model_id(spec))


class Marks:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._unwritten_faults: dict[str, Failure] = {}

    def crash_file(self, mark: str) -> Path:
        return self._state_dir / "crashed" / mark

    def crash(self, mark: str) -> Failure | None:
        """The failure of a model whose load has killed a worker."""
        file = self.crash_file(mark)
        failure = _read_failure(file)
        if not failure:
            return None
        again = f"It is tried again when its files or config change, or when you delete {file}"
        return replace(failure, hint=f"{failure.hint} {again}")

    def maybe_marked(self, specs: Iterable[ModelSpec]) -> Iterator[ModelSpec]:
        """The models whose names have a mark, which may be of other files. It reads no model file."""
        names = set()
        for folder in ("crashed", "isolated"):
            with suppress(OSError):
                names |= {mark.rpartition("-")[0] for mark in os.listdir(self._state_dir / folder)}  # noqa: PTH208
        return (spec for spec in specs if spec.name[:100] in names)

    def blame(self, mark: str, failure: Failure) -> None:
        self._write("crashed", mark, _as_json(failure))
        self.clear_suspicion(mark)

    def fault_file(self, mark: str) -> Path:
        return self._state_dir / "isolated" / mark

    def fault(self, mark: str) -> Failure | None:
        """This model's last crash, hang or other fault while it served."""
        return self._unwritten_faults.get(mark) or _read_failure(self.fault_file(mark))

    def note_fault(self, mark: str, failure: Failure) -> None:
        try:
            self._write("isolated", mark, _as_json(failure))
        except OSError:
            self._unwritten_faults[mark] = failure
        log_failures([failure])

    def faults_stamp(self) -> Stamp | None:
        """Changes when any worker notes a fault, or a mark is deleted."""
        return stamp(self._state_dir / "isolated")

    def suspected_deaths(self, mark: str) -> int:
        """How many workers have died during this model's load, when something else may have killed them."""
        try:
            return int((self._state_dir / "suspects" / mark).read_bytes())
        except (OSError, ValueError):
            return 0

    def must_load_alone(self, mark: str) -> bool:
        """At first a suspect avoids only other suspects. After that, every load and request waits for it."""
        return self.suspected_deaths(mark) > 1

    def suspect(self, mark: str) -> None:
        self._write("suspects", mark, b"%d" % (self.suspected_deaths(mark) + 1))

    def clear_suspicion(self, mark: str) -> None:
        with suppress(OSError):
            (self._state_dir / "suspects" / Path(mark).name).unlink()

    def _write(self, folder: str, mark: str, content: bytes) -> None:
        write_whole(make_private(self._state_dir, folder) / Path(mark).name, content)


def _as_json(failure: Failure) -> bytes:
    return orjson.dumps({"failure": failure.to_dict()})


def _read_failure(file: Path) -> Failure | None:
    try:
        return Failure.from_dict(orjson.loads(file.read_bytes())["failure"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
