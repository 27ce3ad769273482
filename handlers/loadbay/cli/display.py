"""How reports and errors look in a terminal. Users' text is never read as markup or control codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadbay.api.report import STATES
from loadbay.cli.programs import ToolError
from loadbay.failures import Failure
from loadbay.failures.wording import human_bytes, printable

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_COLOURS = {"ready": "green", "loading": "yellow", "degraded": "yellow", "failed": "red"}
_MOST_ROWS = 100  # A row takes a millisecond to draw, for which a starting server answers no one.


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the command with status 1 and the reason, where a traceback would not help."""
    try:
        yield
    except (ToolError, OSError) as error:
        err.print("\n".join(map(printable, str(error).expandtabs().splitlines())), style="red")
        raise typer.Exit(1) from None


def show_failures(failures: Iterable[Failure], console: Console = out) -> None:
    for failure in failures:
        console.print(f"{failure}\n", style="red" if failure.severity == "error" else "yellow")


def show_report(title: str, report: dict[str, Any]) -> None:
    """A heading, a row for each model, and then every failure."""
    pids = ", ".join(str(worker["pid"]) for worker in report["workers"])
    out.print(Text.assemble(printable(title), " is ", state(report["state"]), f" (worker pids: {pids})"))
    if report["models"]:
        table = Table("model", "state", "task", "device", "size", "load", "note", box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        rows = list(report["models"].items())
        if len(rows) > _MOST_ROWS:
            rows.sort(key=lambda row: STATES.index(row[1]["state"]), reverse=True)
        for name, model in rows[:_MOST_ROWS]:
            table.add_row(Text(printable(name)), state(model["state"]), *map(Text, _facts(model)))
        out.print(table, soft_wrap=False)
        if rows[_MOST_ROWS:]:
            out.print(f"and {len(rows) - _MOST_ROWS:,} more, which `loadbay status --json` lists")
    out.print()
    for owner in (report, *report["models"].values()):
        show_failures(map(Failure.from_dict, owner.get("failures", [])))


def state(name: str) -> Text:
    return Text(printable(name), _COLOURS.get(name, ""))


def _facts(model: dict[str, Any]) -> Iterator[str]:
    yield printable(model.get("task") or "")
    yield printable(model.get("device") or "")
    yield human_bytes(model["bytes"]) if model.get("bytes") else ""
    yield "" if model.get("load_seconds") is None else f"{model['load_seconds']:.2f} s"
    notes = {"optional": model.get("required") is False, "unverified": model.get("warmup") == "unverified"}
    split = model.get("split", {})
    shares = [f"{100 * share / sum(split.values()):.3g}% to {name}" for name, share in split.items()]
    yield printable(", ".join([*shares, *(note for note, applies in notes.items() if applies)]))


def show_changes(report: dict[str, Any], shown: dict[str, str]) -> None:
    """Print each model's state that differs from the one in `shown`, and note it there."""
    for name, model in report["models"].items():
        if shown.get(name, "idle") != model["state"]:
            shown[name] = model["state"]
            out.print(Text.assemble("  ", printable(name), ": ", state(model["state"])))
