"""TorchServe's snapshots: a config.properties whose `model_snapshot` lists the registered models."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

Models = dict[str, dict[str, dict[str, Any]]]
"""By name and version."""

_NAME = re.compile(r"\d{17}-\w+\.cfg")
_NUMBERS = ("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay")


def newest_snapshot(logs: Path) -> Path | None:
    return max((one for one in logs.glob("config/*.cfg") if _NAME.fullmatch(one.name)), default=None)


def read_snapshot(text: str) -> Models:
    """Raises `ValueError`."""
    try:
        models: Models = json.loads(text)["models"]
        for versions in models.values():
            for state in versions.values():
                state.update({key: int(state[key]) for key in _NUMBERS}, marName=str(state["marName"]))
                state.update(
                    {key: int(state.get(key) or 120) for key in ("responseTimeout", "startupTimeout")}
                )
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError(f"each version under its `models` needs marName, {', '.join(_NUMBERS)}") from None
    return models


def write_snapshot(logs: Path, kind: str, properties: Mapping[str, str], models: Models) -> None:
    """`kind` is startup, snapshot or shutdown. Raises `OSError`."""
    name = f"{_next_time(logs):%Y%m%d%H%M%S%f}"[:17] + f"-{kind}.cfg"
    count = sum(map(len, models.values()))
    snapshot = {"name": name, "modelCount": count, "created": int(time.time() * 1000), "models": models}
    saved = {**properties, "model_snapshot": json.dumps(snapshot, indent=2)}
    lines = (f"{_escaped(key)}={_escaped(value)}\n" for key, value in saved.items())
    (logs / "config").mkdir(parents=True, exist_ok=True)
    # TorchServe cannot start if the folder holds a file of any other name, so the draft lies outside it.
    draft = logs / f".{name}.{os.getpid()}"
    draft.touch(0o600)  # The properties may hold passwords.
    draft.write_text("".join(["#Saving snapshot\n", *lines]), encoding="ascii")
    draft.replace(logs / "config" / name)


def _next_time(logs: Path) -> datetime:
    """The name decides which is the newest, so it must grow even if the clock is set back."""
    now = datetime.now()
    if newest := newest_snapshot(logs):
        with suppress(ValueError, OverflowError):
            return max(now, datetime.strptime(newest.name[:17], "%Y%m%d%H%M%S%f") + timedelta(milliseconds=1))
    return now


def _escaped(text: str) -> str:
    def escape(found: re.Match[str]) -> str:
        units = found[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return "\\n" if found[0] == "\n" else "".join(f"\\u{unit}" for unit in units)

    return re.sub(r"[^ -~]", escape, re.sub(r"([\\=:#!])", r"\\\1", text))
