"""Opens the fsspec file system for a URL, with short timeouts and the current keys."""

import os
import re
from functools import lru_cache
from string import punctuation
from typing import Any
from urllib.parse import quote

from loadbay.config.urls import is_http, split_url
from loadbay.files.stamps import stamp

CONNECT_SECONDS, SILENT_SECONDS = 5, 15
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def open_url(url: str) -> tuple[Any, str]:
    """The file system, and its name for the URL."""
    import fsspec

    if is_http(url):
        return _http(), _as_sent(url)
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("s3", "s3a"):
        _forget_old_clients(_aws_settings())
    system, path = fsspec.url_to_fs(f"{scheme.lower()}://{rest}", use_listings_cache=False)
    if "s3" in system.protocol:
        # By default s3fs and botocore multiply their retries, and an outage takes minutes to report.
        system.connect_timeout, system.read_timeout, system.retries = CONNECT_SECONDS, SILENT_SECONDS, 2
        system.config_kwargs.setdefault("retries", {"max_attempts": 0})
        system.max_concurrency = 1  # Parts that are fetched side by side report progress only when whole.
    return system, path


def _http() -> Any:
    """aiohttp would rewrite the escapes in a URL and in a redirect, and a signature covers those."""
    import aiohttp
    import fsspec

    options = {
        "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS),
        "trust_env": True,  # for .netrc and proxies
        "requote_redirect_url": False,
    }
    return fsspec.filesystem("http", encoded=True, use_listings_cache=False, client_kwargs=options)


def _as_sent(url: str) -> str:
    """As it was written, but for what a request cannot hold, such as a space."""
    from yarl import URL

    server, path, query = split_url(url)
    path = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", path)
    return str(URL(server)).rstrip("/") + quote(path + query, safe=punctuation)


def _aws_settings() -> tuple[Any, ...]:
    paths = (os.environ.get(variable, default) for variable, default in _AWS_FILES.items())
    stamps = [stamp(os.path.expanduser(path)) for path in paths]  # noqa: PTH111 (pathlib may raise)
    return *stamps, *(item for item in os.environ.copy().items() if item[0].startswith("AWS_"))


@lru_cache(maxsize=1)
def _forget_old_clients(_settings: tuple[Any, ...]) -> None:
    """Runs when the settings have changed. fsspec keeps its clients, and each reads its keys only once."""
    import fsspec

    fsspec.get_filesystem_class("s3").clear_instance_cache()
