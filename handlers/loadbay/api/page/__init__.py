"""The status page: one document, whose script asks only its own server."""

import base64
import hashlib
from collections.abc import Collection, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from loadbay.answer import Answer
from loadbay.api.page.view import ago, duration, rate, view
from loadbay.api.report import Report
from loadbay.api.traffic import Activity, activity_within
from loadbay.failures import human_bytes

if TYPE_CHECKING:
    from jinja2 import Template


def status_page(
    report: Report, activities: Sequence[Activity], only: Collection[str] | None = None
) -> Answer:
    """`only` has the models that the client may see, to which the report is already limited."""
    if only is not None:
        activities = [activity_within(one, only) for one in activities]
    template, policy = _template()
    page = template.render(view(report, activities))
    headers = {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Answer(page.encode(errors="backslashreplace"), "text/html; charset=utf-8", headers=headers)


@cache
def _template() -> tuple["Template", str]:
    """The template, and the content security policy that allows its style sheet and its script alone."""
    import jinja2  # A worker that is never asked for the page never pays for it.

    source, style, script = (
        files(__name__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": human_bytes, "duration": duration, "number": "{:,}".format}
    environment.filters |= {"ago": ago, "rate": rate}
    return environment.from_string(source, {"style": style, "script": script, "policy": policy}), policy


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
