"""What TorchServe's frontend can take as the answer to each kind of gRPC call.

Where an answer makes it throw, it ends the worker. It then throws again on telling the client, and so starts
no other.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from loadbay.answer import Answer
from loadbay.api.call import Call
from loadbay.api.traffic import NO_MODEL
from loadbay.config import Config
from loadbay.frontends.torchserve.oip_grpc import for_grpc, id_of
from loadbay.frontends.torchserve.rows import BatchRow, Transport

log = logging.getLogger("loadbay")

STREAM_FIELD = "stream"


class GrpcCalls:
    def __init__(self, config: Config, archive: str, version: str) -> None:
        self._archive, self._version = archive, version
        self._takes_streams = config.settings.grpc_streams
        self._takes_sequences = config.document.top_level("sequenceBatching", False)
        self._client_timeout = config.document.top_level("clientTimeoutInMills", 0) / 1000
        self._is_continuous = config.document.top_level("continuousBatching", False)
        self._unanswered: dict[str, float] = {}

    def without_stream_field(self, call: Call) -> Call:
        """That field says whether the answer may be sent in parts.

        Only the client knows that its call is not `Predictions`, to which a second part is fatal. Under
        `continuousBatching`, the frontend takes a gRPC client for gone after the first part.
        """
        if not self._takes_streams or STREAM_FIELD not in call.fields:
            return call
        rest = dict(call.fields)
        is_wanted = rest.pop(STREAM_FIELD).content.lower() == b"true"
        return replace(call, fields=rest, wants_tokens=is_wanted and not self._is_continuous)

    def may_answer(self, request_id: str, transport: Transport) -> bool:
        """Without `sequenceBatching`, the frontend closes a `StreamPredictions2` call, but still sends it.

        Under `continuousBatching` it sends that call again in each round. After `clientTimeoutInMills`, it
        drops any answer, which makes one safe.
        """
        if transport != "sequence" or self._takes_sequences:
            return True
        if request_id not in self._unanswered:
            log.warning("loadbay: StreamPredictions2 needs `sequenceBatching`, so a call is left unanswered")
            if self._is_continuous:
                self._unanswered[request_id] = time.monotonic()
        elif 0 < self._client_timeout < time.monotonic() - self._unanswered[request_id]:
            del self._unanswered[request_id]
            return True
        return False

    def may_raise(self, rows: Sequence[BatchRow], batch_size: int) -> bool:
        """An exception is fatal beside `StreamPredictions2`, or a `ModelInfer` whose client has left.

        The batch is longer than `rows` by the calls that are left unanswered.
        """
        return len(rows) == batch_size and all(row.transport in ("http", "grpc") for row in rows)

    def rewrite(self, call: Call, model: str | None) -> Callable[[Answer], Answer] | None:
        """What every answer to this call, errors included, must pass through."""
        if call.protocol != "oip":
            return None
        name = self._archive if model in (None, NO_MODEL) else str(model)
        return partial(for_grpc, request_id=id_of(call), model=name, version=self._version)
