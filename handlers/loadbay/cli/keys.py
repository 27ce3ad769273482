"""The key that `status` sends, as given or from TorchServe's key file. No message or repr holds one."""

import json
import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from loadbay.cli.programs import NoAnswer, ToolError

Api = Literal["inference", "management"]

_TOKEN = re.compile(r"\s*(?:Bearer\s+)?([!-~]+)\s*", re.IGNORECASE)
_NOT_GIVEN = {
    "inference": "Give the inference key, or the path of TorchServe's key_file.json, "
    "with --key or in LOADBAY_KEY.",
    "management": "Listing the archives takes the management key too. Give the path of TorchServe's "
    "key_file.json with --key or in LOADBAY_KEY, or name the archive's URL.",
}


@dataclass(frozen=True)
class Key:
    """The key for one API. `token` is None if the user gave none."""

    api: Api
    token: str | None = field(default=None, repr=False)
    expires: datetime | None = None
    is_from_file: bool = False

    def why_refused(self) -> str:
        """By loadbay's own server or the proxy, whose keys do not expire."""
        return "refused the key." if self.token else "needs a key. Give it with --key or in LOADBAY_KEY."

    def why_torchserve_refused(self) -> str:
        """The likely reason, since TorchServe answers alike for a missing, wrong or expired key."""
        if self.token is None or (self.api == "management" and not self.is_from_file):
            return f"needs a key. {_NOT_GIVEN[self.api]}"
        if self.expires and self.expires <= datetime.now(timezone.utc):
            return (
                f"refused the {self.api} key, which expired at {self.expires:%Y-%m-%d %H:%M:%S} UTC. "
                f"Renew it with the API key: GET /token?type={self.api} on the management port."
            )
        return (
            f"refused the {self.api} key, which is wrong{'' if self.expires else ' or has expired'}. "
            "TorchServe writes new keys to key_file.json at each start and each renewal."
        )

    def redact(self, text: str) -> str:
        return text.replace(self.token, "***") if self.token else text


def read_key(given: str | None, api: Api) -> Key:
    """`given` is the key itself, or the path of TorchServe's key file."""
    given = (given or "").strip()
    if not given:
        return Key(api)
    if given.lower().endswith(".json") or os.path.isfile(given):  # noqa: PTH113 (pathlib may raise, with the key)
        return _from_file(Path(given).expanduser(), api)
    return Key(api, _token(given))


def _from_file(path: Path, api: Api) -> Key:
    content = path.read_bytes() if path.exists() else b""
    if not content:
        raise NoAnswer(f"There are no keys at {path}. TorchServe writes them in the folder it starts in.")
    try:
        entry = json.loads(content)[api]
        # Without Java's nanoseconds, which Python 3.10 cannot read.
        time = entry.get("expiration time", "")[:19]
        expires = datetime.fromisoformat(f"{time}+00:00") if time else None
        return Key(api, _token(entry["key"]), expires, is_from_file=True)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(f"{path} is not TorchServe's key_file.json, or has no {api} key.") from None


def _token(text: str) -> str:
    if not (match := _TOKEN.fullmatch(text)):
        raise ToolError("The key has a space, or another character that no key has.")
    return match[1]
