"""TorchServe's own keys, as ModelConfig.java of 0.12 reads them."""

from dataclasses import dataclass
from typing import Any

DEFAULT_MAX_RESPONSE_SIZE = 6_553_500

_MOST = 2**31 - 1  # anything larger is a Java Long, which the frontend ignores


@dataclass(frozen=True)
class Key:
    type: type
    least: int = 0
    choices: tuple[str, ...] = ()

    def accepts(self, value: Any) -> bool:
        if type(value) is not self.type:
            return False
        if isinstance(value, list):
            return all(Key(int).accepts(item) for item in value)
        if self.choices:
            return str(value).lower() in self.choices
        return type(value) is not int or self.least <= value <= _MOST

    @property
    def expected(self) -> str:
        if self.choices:
            return " or ".join(self.choices)
        others = {bool: "true or false", str: "text", list: "a list of whole numbers", dict: "a mapping"}
        return others.get(self.type, f"a whole number from {self.least} to {_MOST}")

    @property
    def json_schema(self) -> dict[str, Any]:
        if self.choices:
            return {"enum": list(self.choices)}
        if self.type is int:
            return {"type": "integer", "minimum": self.least, "maximum": _MOST}
        if self.type is list:
            return {"type": "array", "items": Key(int).json_schema}
        return {"type": {bool: "boolean", str: "string", dict: "object"}[self.type]}


FRONTEND_KEYS = {
    "minWorkers": Key(int),
    "maxWorkers": Key(int),
    "batchSize": Key(int, 1),
    "maxBatchDelay": Key(int),
    "responseTimeout": Key(int, 1),
    "startupTimeout": Key(int, 1),
    "deviceType": Key(str, choices=("cpu", "gpu")),
    "deviceIds": Key(list),
    "parallelType": Key(str, choices=("tp", "pp", "pptp", "custom")),
    "parallelLevel": Key(int),
    "torchrun": Key(dict),
    "maxRetryTimeoutInSec": Key(int),
    "clientTimeoutInMills": Key(int),
    "jobQueueSize": Key(int),
    "useJobTicket": Key(bool),
    "sequenceMaxIdleMSec": Key(int),
    "sequenceTimeoutMSec": Key(int),
    "maxSequenceJobQueueSize": Key(int, 1),
    "maxNumSequence": Key(int, 1),
    "continuousBatching": Key(bool),
    "sequenceBatching": Key(bool),
    "asyncCommunication": Key(bool),
    "useVenv": Key(bool),
}
TORCHRUN_KEYS = {
    "nnodes": Key(int, 1),
    "nproc-per-node": Key(int, 1),
    "rdzv-backend": Key(str),
    "rdzv-endpoint": Key(str),
    "rdzv-conf": Key(str),
    "monitor-interval": Key(int, 1),
    "node-rank": Key(int),
    "OMP_NUMBER_THREADS": Key(int, 1),
}
