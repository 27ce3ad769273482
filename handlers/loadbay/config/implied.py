"""The task that an entry implies without naming it."""

from typing import Any

from loadbay.config.document import Document
from loadbay.config.urls import is_url
from loadbay.models.backends.registry import implied_task


def with_implied_task(entry: Any, document: Document) -> Any:
    if not isinstance(entry, dict) or entry.get("task"):
        return entry
    if entry.get("handler"):
        return entry | {"task": "handler"}
    if entry.get("class") or "split" in entry:
        return entry
    backend, path = str(entry.get("backend") or "").strip().lower(), entry.get("path")
    if isinstance(path, str) and (document.url or is_url(path)):
        # Until it has been downloaded, only an archive is known by its name.
        name = path.partition("?")[0].rpartition("/")[2]
        path = name if "." in name else None
    task = implied_task(backend, document.path.parent, path if isinstance(path, str) else None)
    return entry | {"task": task} if task else entry
