"""The ways for a request to fail, other than `BadRequest`. A class's name is the error's `type`."""

from collections.abc import Sequence

from loadbay.failures.failure import Failure


class RequestError(Exception):
    status = 500

    def __init__(self, message: str, failures: Sequence[Failure] = ()) -> None:
        super().__init__(message)
        self.failures = tuple(failures)


class InferenceFailure(RequestError):
    pass


class ModelCrashed(RequestError):
    pass


class NeverRan(ModelCrashed):
    """The process had died before it was sent the request."""


class InferenceTimeout(RequestError):
    status = 504


class ModelNotFound(RequestError):
    status = 404


class ModelBusy(RequestError):
    status = 429


class ClientLeft(RequestError):
    status = 499  # as nginx counts it


class ModelLoading(RequestError):
    status = 503


class ModelLoadFailure(RequestError):
    status = 503
