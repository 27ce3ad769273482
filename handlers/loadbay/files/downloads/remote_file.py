"""Lists and reads remote files through fsspec, and names what goes wrong."""

import errno
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from loadbay.config.urls import is_http, shown, split_url, url_under
from loadbay.failures import Failure, Kind, LoadError, summary
from loadbay.failures.network import http_status, network_cause
from loadbay.files.downloads.file_systems import open_url
from loadbay.files.downloads.http_folder import FolderPage

_MOST_FILES, _MOST_LEVELS = 2000, 8
_VERSION_FIELDS = ("ETag", "etag", "Content-MD5", "md5Hash", "Last-Modified", "LastModified", "mtime")
_REFUSED, _NOT_FOUND = (401, 403), (404, 410)

Info = dict[str, Any]
"""What fsspec says of a file or a folder."""


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(compare=False, repr=False)  # A listing may sign its links anew each time.
    name: str
    """Its relative path in a download."""
    size: int | None
    version: str
    """Its ETag, checksum or date, or empty if the server gives none."""


class NoFileError(LoadError):
    """An answer that may mean that the URL names no file: not found, refused, or an empty page."""


class NotFoundError(NoFileError):
    pass


class RefusedError(NoFileError):
    pass


class EmptyError(NoFileError):
    """A web page, or an empty folder."""


def last_name(url: str) -> str:
    path = unquote(split_url(url)[1]) if is_http(url) else url.partition("://")[2].partition("?")[0]
    name = PurePosixPath(path).name
    return name if name.strip(".") else "download"


def look_up(url: str) -> Info:
    """Describes one file or folder, without listing the folder. Raises `LoadError`."""
    with _named_failures(url):
        system, path = open_url(url)
        try:
            info: Info = system.info(path)
        except FileNotFoundError as error:
            if _has_lost_token(url, error.__cause__):
                return look_up(_as_folder(url))
            raise
    # Over HTTP, a folder is a page of links.
    is_page = info.get("mimetype") == "text/html" and not last_name(url).endswith((".html", ".htm"))
    return info | {"type": "directory"} if is_http(url) and is_page else info


def files_at(url: str, name: str) -> list[RemoteFile]:
    """The file at this URL, under `name`, or else all the folder's files below `name`. Raises `LoadError`."""
    if (info := look_up(url))["type"] != "directory":
        return [_described(url, name, info)]
    entries, files = _entries(url), []
    try:
        for file in _walk(entries or [], name):
            files.append(file)
            if len(files) > _MOST_FILES:
                problem = f"is a folder of more than {_MOST_FILES:,} files"
                raise LoadError(_failure(url, Kind.ARTIFACT_FORMAT, problem))
    except NoFileError as error:  # The folder is there, whatever is said of its contents.
        raise LoadError(*error.failures) from None
    if not files:
        raise EmptyError(_failure(url, Kind.ARTIFACT_MISSING, "is a web page or an empty folder"))
    return sorted(files, key=lambda file: file.name)


def download(file: RemoteFile, target: Path, on_bytes: Callable[[int], None]) -> None:
    """`on_bytes` is told of each piece, and may raise to stop the download."""
    with _named_failures(file.url):
        from fsspec.callbacks import Callback

        class Progress(Callback):  # type: ignore[misc]
            def relative_update(self, inc: int = 1) -> None:
                on_bytes(inc)

        system, path = open_url(file.url)
        target.parent.mkdir(parents=True, exist_ok=True)
        system.get_file(path, str(target), callback=Progress())
        size = target.stat().st_size
        if file.size not in (None, size):
            raise _interrupted(file.url, f"ended after {size:,} bytes, where {file.size:,} were announced")
        if file.version and _described(file.url, file.name, system.info(path)) != file:
            raise _interrupted(file.url, "changed during its download")


@dataclass(frozen=True)
class _Entry:
    """What a folder's listing says of one file or folder in it."""

    name: str
    url: str
    info: Info | None


def _walk(entries: Iterable[_Entry], folder: str, level: int = 1) -> Iterator[RemoteFile]:
    """fsspec's own walk takes a folder that it cannot list for an empty one."""
    for entry in entries:
        if not _is_plain(entry.name):
            continue
        name, info = f"{folder}/{entry.name}", entry.info or look_up(entry.url)
        if info["type"] != "directory":
            yield _described(entry.url, name, info)
        elif level == _MOST_LEVELS:
            problem = f"is more than {_MOST_LEVELS} folders deep"
            raise LoadError(_failure(entry.url, Kind.ARTIFACT_FORMAT, problem))
        elif (inner := _entries(entry.url)) is None:
            raise _interrupted(entry.url, "is a web page that lists no folder")
        else:
            yield from _walk(inner, name, level + 1)


def _entries(url: str) -> list[_Entry] | None:
    """None for a web page that is no listing."""
    with _named_failures(url):
        if is_http(url):
            return _links(_as_folder(url))
        system, path = open_url(url)
        folder = path.rstrip("/") + "/"
        # S3 lists every level at once. Other systems, and S3 with a `maxdepth`, hide errors in `find`.
        is_flat = "s3" in system.protocol
        found = system.find(folder, detail=True).values() if is_flat else system.ls(folder, detail=True)
        named = {info["name"].removeprefix(folder): info for info in found if info["name"].startswith(folder)}
        return [
            _Entry(name.rstrip("/"), url_under(url, name), info)
            for name, info in named.items()
            if info["type"] == "directory" or not name.endswith("/")  # not the object that marks a folder
        ]


def _links(url: str) -> list[_Entry] | None:
    system, path = open_url(url)
    page = FolderPage(url, system.cat_file(path).decode(errors="replace"))
    if not page.is_listing:
        return None
    return [
        _Entry(name.rstrip("/"), link, {"type": "directory"} if name.endswith("/") else None)
        for name, link in page.links.items()
    ]


def _has_lost_token(url: str, error: BaseException | None) -> bool:
    """A server that redirects a folder's URL to one with a slash may drop the query on the way."""
    _, path, query = split_url(url)
    refused = getattr(error, "request_info", None)
    return bool(query and refused and refused.url.path.endswith("/") and not path.endswith("/"))


def _as_folder(url: str) -> str:
    server, path, query = split_url(url)
    return f"{server}{path.rstrip('/')}/{query}"


def _described(url: str, name: str, info: Info) -> RemoteFile:
    version = next((str(info[key]) for key in _VERSION_FIELDS if info.get(key)), "")
    return RemoteFile(url, name, info.get("size"), version)


def _is_plain(name: str) -> bool:
    """Not hidden, and nothing that would lead out of the download's folder."""
    return all(part and part[0] != "." and "\0" not in part for part in name.split("/"))


@contextmanager
def _named_failures(url: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        raise _explained(url, error) from None


def _explained(url: str, error: BaseException) -> LoadError:
    if is_http(url) and isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__  # fsspec calls every HTTP fault a missing file.
    status, cause = http_status(error), network_cause(error)
    if isinstance(error, ImportError):
        hint = f"Run `pip install {shlex.quote('loadbay[remote]')}`, or install the package for its scheme."
        problem = "needs a package that is not installed"
        return LoadError(_failure(url, Kind.DEPENDENCY_MISSING, problem, hint, summary(error)))
    if isinstance(error, FileNotFoundError) or status in _NOT_FOUND:
        hint = "Correct the URL, or upload the file."
        return NotFoundError(_failure(url, Kind.ARTIFACT_MISSING, "does not exist", hint))
    if isinstance(error, PermissionError) or status in _REFUSED or "Credentials" in type(error).__name__:
        hint = "Give loadbay's user credentials that may read it: the AWS_* variables, or ~/.netrc for HTTPS."
        return RefusedError(_failure(url, Kind.PERMISSION_DENIED, "may not be read", hint, cause))
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free some space, or set LOADBAY_CACHE_DIR to a larger disk."
        problem = "does not fit on the cache's disk"
        return LoadError(_failure(url, Kind.DISK_FULL, problem, hint, retryable=True))
    if type(error) is ValueError or "InvalidU" in type(error).__name__:
        hint = "Check its scheme and its port. In a password, write / as %2F, ? as %3F and # as %23."
        return LoadError(_failure(url, Kind.CONFIG_INVALID, "is not a URL that fsspec reads", hint))
    hint = "Check that the server can be reached from this host."
    return LoadError(_failure(url, Kind.DOWNLOAD_FAILED, "could not be read", hint, cause, retryable=True))


def _interrupted(url: str, problem: str) -> LoadError:
    return LoadError(_failure(url, Kind.DOWNLOAD_FAILED, problem, retryable=True))


def _failure(
    url: str,
    kind: Kind,
    problem: str,
    hint: str | None = None,
    cause: str | None = None,
    *,
    retryable: bool = False,
) -> Failure:
    return Failure(kind, f"{shown(url)} {problem}.", hint=hint, cause=cause, retryable=retryable)
