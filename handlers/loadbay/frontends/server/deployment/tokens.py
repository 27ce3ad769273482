"""TorchServe's token keys, and the key_file.json that holds them."""

import hmac
import json
import os
import secrets
from datetime import datetime, timedelta, timezone
from pathlib import Path

from loadbay.answer import Answer
from loadbay.frontends.server.access import hide_key
from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.http_request import HttpRequest

_EXPIRING = ("management", "inference")
_REASON = "failed. Token either incorrect, expired, or not provided correctly"


class Tokens:
    def __init__(self, file: Path, minutes: float) -> None:
        self._file, self._life = file, timedelta(minutes=minutes)
        self._keys: dict[str, str] = {}
        self._expiries: dict[str, datetime] = {}

    def issue(self, *apis: str) -> None:
        """New keys for these, or for all. Raises `OSError`, and the old keys then stay."""
        keys = self._keys | {api: secrets.token_hex(24) for api in apis or (*_EXPIRING, "API")}
        expiries = self._expiries | dict.fromkeys(apis or _EXPIRING, datetime.now(timezone.utc) + self._life)
        content = {api: {"key": key} for api, key in keys.items()}
        for api, expiry in expiries.items():
            content[api]["expiration time"] = expiry.isoformat().replace("+00:00", "Z")
        draft = self._file.with_name(f".{secrets.token_hex(8)}.json")
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(content, file, indent=2)
        draft.replace(self._file)
        self._keys, self._expiries = keys, expiries

    def remove_file(self) -> None:
        self._file.unlink(missing_ok=True)

    def require(self, api: str, request: HttpRequest) -> None:
        """`api` is inference or management. A handler never sees the key."""
        if not self._opens(api, request):
            raise ApiError(400, "InvalidKeyException", f"Token Authorization {_REASON}")
        request.client = api
        hide_key(request.sent_headers, api)

    def renew(self, request: HttpRequest) -> Answer:
        """`GET /token?type=inference`."""
        api = request.query.get("type", "")
        if not (self._opens("API", request) and api in _EXPIRING):
            raise ApiError(400, "InvalidKeyException", f"Token Authentication {_REASON}")
        self.issue(api)
        return Answer(b"\n")

    def _opens(self, api: str, request: HttpRequest) -> bool:
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(sent.strip().encode(errors="replace"), self._keys[api].encode())
        has_expired = api in self._expiries and datetime.now(timezone.utc) > self._expiries[api]
        return is_right and scheme == "Bearer" and not has_expired
