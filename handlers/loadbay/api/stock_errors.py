"""The errors of an existing handler as stock TorchServe words them, to the byte."""

from loadbay.answer import Answer
from loadbay.api.responses import error_response
from loadbay.failures.request_errors import InferenceFailure, InferenceTimeout, ModelBusy, ModelCrashed
from loadbay.host.telemetry.failure_log import log_failures
from loadbay.models.backends.handler.errors import stock_answer

WORKER_DIED = stock_answer(500, "Worker died.")
_BY_STATUS = {503: stock_answer(503, "Prediction failed"), 507: stock_answer(507, "Out of resources")}


def stock_error(name: str, version: str | None, error: Exception) -> Answer:
    """An error that TorchServe has no words for keeps loadbay's."""
    if isinstance(error, ModelBusy):
        return queue_is_full(name, version)
    if isinstance(error, InferenceFailure):
        log_failures(error.failures)
        return _BY_STATUS.get(error.status, WORKER_DIED)
    if isinstance(error, ModelCrashed) or (isinstance(error, InferenceTimeout) and error.failures):
        return WORKER_DIED
    return error_response(error)


def is_full_queue(answer: Answer) -> bool:
    return answer.status == 503 and answer.body.endswith(b'exceeds maxSequenceJobQueueSize"\n}\n')


def queue_is_full(name: str, version: str | None = None) -> Answer:
    """`name` and `version` are as the request gave them."""
    model = f'Model "{name}" Version {version}' if version else f'Model "{name}'
    message = (
        f'{model}" has no worker to serve inference request. Please use scale workers API to add workers. '
        "If this is a sequence inference, please check if it is closed, or expired; "
        "or exceeds maxSequenceJobQueueSize"
    )
    return stock_answer(503, message, "ServiceUnavailableException")
