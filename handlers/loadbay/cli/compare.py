"""`loadbay compare`: sends the same requests to two servers, and shows where the answers differ."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Annotated, Any

import typer

from loadbay.cli.body_differences import ABSENT, Difference, Tolerance, differences
from loadbay.cli.display import exit_on_error, out
from loadbay.cli.programs import ToolError
from loadbay.cli.recorded_requests import read_requests
from loadbay.cli.replay import Replayed, ReplayTarget
from loadbay.failures import counted
from loadbay.failures.wording import printable

_KEY_HELP = "That server's key, or the path of its key_file.json."
_SHOWN_DIFFERENCES, _SHOWN_CHARACTERS = 10, 160


def compare(
    old_url: Annotated[str, typer.Argument(metavar="OLD_URL", help="http://HOST:PORT")],
    new_url: Annotated[str, typer.Argument(metavar="NEW_URL", help="http://HOST:PORT")],
    source: Annotated[
        Path,
        typer.Argument(metavar="REQUESTS", exists=True, help="JSON lines, or a folder of MODEL/FILE bodies."),
    ],
    rtol: Annotated[float, typer.Option(min=0, help="The relative tolerance for floats.")] = 1e-4,
    atol: Annotated[float, typer.Option(min=0, help="The absolute tolerance for floats.")] = 1e-6,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A JSON key not to compare. May be repeated.")
    ] = None,
    old_key: Annotated[str | None, typer.Option(envvar="LOADBAY_OLD_KEY", help=_KEY_HELP)] = None,
    new_key: Annotated[str | None, typer.Option(envvar="LOADBAY_NEW_KEY", help=_KEY_HELP)] = None,
    timeout: Annotated[float, typer.Option(min=0.01, max=86400, help="Seconds of silence to allow.")] = 120,
) -> None:
    """Replay requests against two servers. Exits with 1 if a status or a body differs."""
    if not all(map(math.isfinite, (rtol, atol, timeout))):
        raise typer.BadParameter("--rtol, --atol and --timeout must be finite.")
    tolerance = Tolerance(rtol, atol, ignore or ())
    seconds: dict[str, list[float]] = {"old": [], "new": []}
    different = refused = 0
    with exit_on_error():
        old, new = (
            ReplayTarget("old", old_url, old_key, timeout),
            ReplayTarget("new", new_url, new_key, timeout),
        )
        requests = read_requests(source)

        def redact(text: str) -> str:
            return old.redact(new.redact(text))

        for request in requests:
            before, after = old.send(request), new.send(request)
            if before.status and after.status:
                seconds["old"].append(before.seconds)
                seconds["new"].append(after.seconds)
            if found := _differences(before, after, tolerance):
                different += 1
                heading = (
                    f"{request.where}  {request.method} {request.path}  {_took(before)} -> {_took(after)}"
                )
                out.print(printable(redact(heading)), style="red")
                for line in _lines(found, redact):
                    out.print(f"  {printable(line)}")
            elif (before.status or 0) >= 400:
                refused += 1
        for side, times in seconds.items():
            if times:
                out.print(f"{side}: {_latencies(times)}")
        same = f"{len(requests) - different} the same" + (f" ({refused} refused by both)" if refused else "")
        out.print(f"{counted(len(requests), 'request')}: {same}, {different} different.")
        if refused == len(requests):
            raise ToolError("Both servers refused every request. Check the ports and the models' names.")
    raise typer.Exit(1 if different else 0)


def _differences(old: Replayed, new: Replayed, tolerance: Tolerance) -> list[Difference]:
    if old.status and old.status == new.status:
        return differences(old.body, new.body, tolerance)
    statuses = (one.status or b"no answer" for one in (old, new))
    return [Difference("status", *statuses), Difference("body", old.body, new.body)]


def _lines(found: Sequence[Difference], redact: Callable[[str], str]) -> Iterator[str]:
    """Keys are taken out before a text is cut, or a part of one could be left."""
    for where, *values in found[:_SHOWN_DIFFERENCES]:
        texts = [_text(value, redact) for value in values]
        alike = sum(1 for _ in takewhile(bool, map(eq, *texts)))
        start = max(0, alike - _SHOWN_CHARACTERS // 2)
        yield f"{_excerpt(redact(where), 0)}: {_excerpt(texts[0], start)} -> {_excerpt(texts[1], start)}"
    if len(found) > _SHOWN_DIFFERENCES:
        yield f"and {len(found) - _SHOWN_DIFFERENCES} more"


def _text(value: Any, redact: Callable[[str], str]) -> str:
    if value is ABSENT:
        return "(absent)"
    if isinstance(value, bytes):
        return redact(value.decode(errors="backslashreplace")) or "(empty)"
    return redact(json.dumps(value, ensure_ascii=False))


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    return ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")


def _took(answer: Replayed) -> str:
    return f"{answer.seconds * 1000:.1f} ms" if answer.status else "no answer"


def _latencies(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    shares = {"median": 0.5, "p95": 0.95, "slowest": 1}
    return ", ".join(
        f"{name} {ordered[math.ceil(share * len(ordered)) - 1] * 1000:.1f} ms"
        for name, share in shares.items()
    )
