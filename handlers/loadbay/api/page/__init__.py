"""The status page: one document with no script, which asks for nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from loadbay.failures import human_bytes
from loadbay.engine.lifecycle.ledger import Ledger
from loadbay.engine.lifecycle.store import ModelStore
from loadbay.engine.status.activity import activity_of
from loadbay.api.page.view import duration, view
from loadbay.engine.status.status_store import StatusStore
from loadbay.api.traffic import Traffic

if TYPE_CHECKING:
    from jinja2 import Template


def status_page(
    models: ModelStore, status: StatusStore, traffic: Traffic, budget: int | None
) -> tuple[bytes, dict[str, str]]:
    """The page, and the headers to send with it."""
    activities = [activity_of(models, traffic), *status.shared_by_peers()]
    limit = budget or Ledger(revision.estimate for revision in models.open_revisions()).capacity()
    template, policy = _template()
    page = template.render(
        view(status.report(), activities, limit),
        archive=status.archive,
        has_budget=bool(budget),
        isolated_by_config={name for name, slot in models.items() if slot.spec and slot.spec.wants_process},
    )
    headers = {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
    }
    return page.encode(errors="backslashreplace"), headers


@cache
def _template() -> tuple["Template", str]:
    """The template, and the content security policy that allows its style sheet alone."""
    import jinja2  # A worker that is never asked for the page never pays for it.

    source, style = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css"))
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": human_bytes, "duration": duration, "number": "{:,}".format}
    return environment.from_string(source, {"style": style, "policy": policy}), policy
