"""A deployment's gRPC errors, with TorchServe's statuses. The details are a message and a Java class."""

from typing import Any

from grpc import StatusCode

from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.rpc.service import Aborted

_BY_HTTP_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_OF_ARCHIVES = ("ModelNotFoundException", "ModelVersionNotFoundException", "InvalidModelException")
_PACKAGES = {
    **dict.fromkeys([*_OF_ARCHIVES, "ModelException"], "archive.model"),
    "DownloadArchiveException": "archive",
}
# A client drops a call whose percent-encoded details pass 8 KiB.
_MESSAGE_BYTES = 1500


def aborted(error: ApiError, status: Any = None) -> Aborted:
    """Without a `status`, the one for the error's HTTP status."""
    usual = StatusCode.FAILED_PRECONDITION if error.status < 500 else StatusCode.INTERNAL
    message = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    type_ = f"org.pytorch.serve.{_PACKAGES.get(error.type, 'http')}.{error.type[:80]}"
    return Aborted(status or _BY_HTTP_STATUS.get(error.status, usual), f"{message}\n{type_}", error.status)
