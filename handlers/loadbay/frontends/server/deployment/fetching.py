"""Copies an archive from a URL into its store, if `allowed_urls` admits that URL and every redirect."""

import os
import re
import shutil
import stat
import uuid
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from loadbay.frontends.server.deployment.errors import ApiError

_URL = re.compile(r"(file|https?)://", re.IGNORECASE)
_STALL_SECONDS = 60


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def file_name(url: str) -> str:
    """The name that it has in the store."""
    path = re.split(r"[?#]", url)[0] if is_url(url) else url
    return re.split(r"[/\\]", path)[-1]


def is_allowed(url: str, allowed_urls: str) -> bool:
    patterns = filter(None, allowed_urls.split(","))
    return ".." not in unquote(url) and any(re.fullmatch(one, url, re.IGNORECASE) for one in patterns)


def require_allowed(url: str, allowed_urls: str, error_type: str = "ModelNotFoundException") -> None:
    if not is_allowed(url, allowed_urls):
        advice = "" if allowed_urls else ". Set `allowed_urls` in config.properties to admit it."
        raise ApiError(404, error_type, f"Given URL {url} does not match any allowed URL(s){advice}")


def fetch(url: str, store: Path, allowed_urls: str) -> Path:
    """It blocks, and raises `ApiError`. No partial file is ever seen under the archive's name."""
    require_allowed(url, allowed_urls)
    target, draft = store / file_name(url), store / f".{uuid.uuid4().hex}.download"
    exists = ApiError(500, "InternalServerException", f"Model file already exists {file_name(url)}")
    if file_name(url) and os.path.lexists(target):
        raise exists
    try:
        with _open(url, allowed_urls) as source, draft.open("xb") as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            if getattr(source, "length", None):
                raise IncompleteRead(b"")
        if file_name(url) and os.path.lexists(target):
            raise exists
        draft.rename(target)
    except (OSError, ValueError, HTTPException):
        raise ApiError(400, "DownloadArchiveException", f"Failed to download archive from: {url}") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    return target


def _open(url: str, allowed_urls: str) -> IO[bytes]:
    if url.lower().startswith("file:"):
        path = Path(unquote(urlsplit(url).path))
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("It is not a plain file.")
        return path.open("rb")
    response: IO[bytes] = build_opener(_Redirects(allowed_urls)).open(url, timeout=_STALL_SECONDS)
    return response


class _Redirects(HTTPRedirectHandler):
    def __init__(self, allowed_urls: str) -> None:
        self._allowed_urls = allowed_urls

    def redirect_request(
        self, request: Request, response: Any, code: int, message: str, headers: Any, url: str
    ) -> Request | None:
        if urlsplit(url).scheme not in ("http", "https") or not is_allowed(url, self._allowed_urls):
            response.close()
            problem = f"Given URL {request.full_url} redirects to one that does not match any allowed URL(s)"
            raise ApiError(404, "ModelNotFoundException", problem)
        return super().redirect_request(request, response, code, message, headers, url)
