"""`loadbay explain`: the load failures and serving faults in any log or traceback."""

import io
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from loadbay.checks.explain import explain_log
from loadbay.cli.display import exit_on_error, out, show_failures
from loadbay.cli.programs import ToolError
from loadbay.failures import Failure

_UNREADABLE = {
    rb"(\xff\xfe|\xfe\xff)?\0?([\t-~]\0){8}": "The log is UTF-16, as PowerShell's `>` writes it. "
    "Save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`.",
    rb"\x1f\x8b\x08": "The log is compressed. Pipe it through `zcat`.",
}


def explain(
    log: Annotated[Path, typer.Argument(help="A log or traceback; - is standard input.")] = Path("-"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the failures as JSON.")] = False,
) -> None:
    """Name the load failures in any log, and the faults of loadbay's models. The root cause comes first."""
    with exit_on_error(), sys.stdin.buffer if log == Path("-") else log.open("rb") as raw:
        failures = explain_log(_as_text(raw))
    if as_json:
        typer.echo(json.dumps({"failures": [failure.to_dict() for failure in failures]}, indent=2))
    elif failures:
        show_failures(map(_with_count, failures))
    else:
        out.print("No load failure found.")


def _as_text(raw: Any) -> TextIO:
    buffered = io.BufferedReader(raw)
    for start, problem in _UNREADABLE.items():
        if re.match(start, buffered.peek()):
            raise ToolError(problem)
    return io.TextIOWrapper(buffered, encoding="utf-8-sig", errors="replace")


def _with_count(failure: Failure) -> Failure:
    count = failure.details["count"]
    return replace(failure, message=f"{failure.message} (seen {count} times)") if count > 1 else failure
