"""What an archive's own YAML says of sequences, and the headers that mark them."""

import os

from loadbay.config.document import Document

# A handler's context reads the same variables.
SEQUENCE_ID = os.environ.get("TS_REQUEST_SEQUENCE_ID", "ts_request_sequence_id")
SEQUENCE_START = os.environ.get("TS_REQUEST_SEQUENCE_START", "ts_request_sequence_start")
SEQUENCE_END = os.environ.get("TS_REQUEST_SEQUENCE_END", "ts_request_sequence_end")


def sequence_limits(settings: Document) -> dict[str, int] | None:
    """As the report gives them. None without `sequenceBatching`."""
    if not settings.top_level("sequenceBatching", False):
        return None
    return {
        "max_open": max(1, settings.top_level("maxNumSequence", 1)),
        "max_waiting": max(1, settings.top_level("maxSequenceJobQueueSize", 1)),
        "idle_ms": settings.top_level("sequenceMaxIdleMSec", 0),
        "timeout_ms": max(0, settings.top_level("sequenceTimeoutMSec", 0)),
    }
