"""The URLs that a config may give in place of a file's name."""

import re
from posixpath import join, normpath
from urllib.parse import quote

_SCHEME = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_PARTS = re.compile(r"([^:]*://[^/?#]*)([^?#]*)(\?[^#]*)?")
_HOST = re.compile(r"(\[[\w:.%]*\]|[^:]*)(:\d+)?")


def is_url(name: str) -> bool:
    return _SCHEME.match(name) is not None


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_url(url: str) -> tuple[str, str, str]:
    """All up to the path, the path, and the query with its `?`. Each is as it was written."""
    parts = _PARTS.match(url)
    return (parts[1], parts[2], parts[3] or "") if parts else ("", url, "")


def url_under(folder: str, name: str) -> str:
    """The folder's query is kept, since it may be a token for all that the folder holds."""
    if not is_http(folder):
        scheme, _, path = folder.partition("://")
        return f"{scheme}://{normpath(join(path, name))}"
    server, path, query = split_url(folder)
    path = normpath(join(path or "/", quote(name)))
    return server + (path.rstrip("/") + "/" if name.endswith("/") else path) + query


def shown(url: str) -> str:
    """For messages: the scheme, the host and the path, which leaves out the user, password and query."""
    server, path, _ = split_url(url)
    scheme, _, authority = server.partition("://")
    user, _, host = authority.rpartition("@")
    # A password that holds /, ? or # ends the host early, and what seems to be the host is a part of it.
    if not _HOST.fullmatch(host) or (":" in user and "@" in url.removeprefix(server)):
        return f"{scheme}://..."
    return f"{scheme}://{host}{path.partition('::')[0]}"  # fsspec chains URLs with `::`.


def without_password(url: str) -> str:
    """The URL as a cache's key, which must survive a new password. The user and query may pick the file."""
    return re.sub(r"^([^:]*://[^:/?#\[]*):[^/?#]*@", r"\1@", url)
