"""One registered version of a model: its workers, its queue and its description."""

import asyncio
import os
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import orjson

from loadbay.answer import Answer, error_answer
from loadbay.api.call import Call
from loadbay.api.stock_errors import queue_is_full
from loadbay.frontends.server.deployment.errors import ApiError
from loadbay.frontends.server.deployment.fetching import file_name, is_url
from loadbay.frontends.server.deployment.hosts import POLL_SECONDS, Failures, Host
from loadbay.frontends.server.deployment.model_store import Archive
from loadbay.frontends.server.deployment.properties import Settings
from loadbay.frontends.server.deployment.registration import SNAPSHOT_KEYS, Registration, Tuning
from loadbay.frontends.server.ticket import Ticket

_FIRST_WORKER_ID = 9000


class ModelVersion:
    def __init__(
        self,
        asked: Registration,
        source: Path,
        archive: Archive,
        tuning: Tuning,
        host: Host,
        settings: Settings,
        *,
        for_workflow: bool,
    ) -> None:
        self.name, self.version, self.url = archive.name, archive.version, asked.url
        self.source, self.archive, self.tuning, self.host = source, archive, tuning, host
        self.for_workflow, self._handler, self._settings = for_workflow, asked.handler, settings
        self.workers = 0
        """How many it is meant to have."""
        own = archive.config.top_level
        self._queue_size: int = max(0, own("jobQueueSize", 0)) or settings.number("job_queue_size")
        self._client_timeout: float = max(0, own("clientTimeoutInMills", 0)) / 1000
        self._uses_tickets: bool = own("useJobTicket", False)
        self._resizing, self._is_open = asyncio.Lock(), asyncio.Event()
        self._held = 0
        """Requests that wait for its first worker."""
        self._failed_since: float | None = None
        self._started = time.time()

    def scale(self, least: int, most: int) -> "asyncio.Task[Failures]":
        """It takes effect for new requests at once. As under TorchServe, workers go only past `most`."""
        self.tuning = self.tuning._replace(min_workers=least, max_workers=most)
        self.workers = max(least, min(self.workers, most)) if least else 0
        return asyncio.create_task(self._resize())

    async def _resize(self) -> Failures:
        async with self._resizing:
            if not self.workers:
                await self._drain()
            count = self.workers
            if not count:
                self._is_open.clear()
            elif not self._is_open.is_set():
                self._started = time.time()
            failures = await self.host.resize(count)
            if count:
                self._is_open.set()
            self._failed_since = time.monotonic() if failures else None
            return failures

    async def _drain(self) -> None:
        deadline = time.monotonic() + self._settings.number("unregister_model_timeout")
        if self._held:  # They were taken while it had workers, and none will come now.
            self._is_open.set()
        while (self._held or self.host.depth()) and not self.workers and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)

    async def submit(
        self, call: Call, url_path: str = "", *, named_version: str | None = None
    ) -> Answer | Ticket:
        """Waits while its first worker loads. Raises `ApiError` if it has no worker, or its queue is full."""
        if not self.workers or self._is_full():
            raise self._unavailable(named_version)
        patience = self._client_timeout
        if not self._is_open.is_set():
            arrived = time.monotonic()
            self._held += 1
            try:
                await asyncio.wait_for(self._is_open.wait(), patience or None)
            except asyncio.TimeoutError:
                return error_answer(504, "InferenceTimeout", f"It waited {patience:g} s, and did not run.")
            finally:
                self._held -= 1
            patience -= time.monotonic() - arrived
            if not self.workers and not self.host.pids():
                raise self._unavailable(named_version)
        return self.host.submit(call, url_path, max(patience, 0.001) if self._client_timeout else None)

    def _is_full(self) -> bool:
        if self.archive.is_loadbay and self._is_open.is_set():
            return False  # Each of its models has a queue of its own.
        return self._held + self.host.depth() >= self._running_room + (
            0 if self._uses_tickets else self._queue_size
        )

    @property
    def _running_room(self) -> int:
        return self.workers * max(1, self.tuning.batch_size) if self._is_open.is_set() else 0

    def _unavailable(self, named_version: str | None) -> ApiError:
        error = orjson.loads(queue_is_full(self.name, named_version).body)
        return ApiError(error["code"], error["type"], error["message"])

    def is_healthy(self) -> bool:
        """As under TorchServe, it is until it has failed for `maxRetryTimeoutInSec`."""
        if not (self.workers and self.host.has_failed()):
            self._failed_since = None
            return True
        self._failed_since = self._failed_since or time.monotonic()
        patience: int = self.archive.config.top_level("maxRetryTimeoutInSec", 300)
        return time.monotonic() - self._failed_since < patience

    def saved(self, *, is_default: bool) -> dict[str, Any]:
        """Its part of a snapshot. TorchServe's own forget a `handler`, and a folder outside the store."""
        stored = file_name(self.url or "")
        is_stored = is_url(self.url or "") or self.source == self._settings.model_store / stored
        return {
            "defaultVersion": is_default,
            "marName": stored if is_stored else str(self.source),
            **dict(zip(SNAPSHOT_KEYS, self.tuning, strict=True)),
            "runtimeType": self.archive.runtime,
            **({"handler": self._handler} if self._handler else {}),
        }

    def described(self, *, loaded_at_startup: bool) -> dict[str, Any]:
        own, gpus = self.archive.config.top_level, self._settings.gpus
        on_gpu = gpus > 0 and own("deviceType", "").lower() != "cpu"
        device_ids = self.archive.gpu_ids(gpus)
        sequences = {
            "sequenceMaxIdleMSec": 0,
            "sequenceTimeoutMSec": 0,
            "maxNumSequence": 1,
            "maxSequenceJobQueueSize": 1,
        }
        has_sequences = own("sequenceMaxIdleMSec", 0) > 0
        ranks = self.host.site.pool.supervisor.deployment.ranks
        pending = min(self._queue_size, max(0, self._held + self.host.depth() - self._running_room))
        return {
            "modelName": self.name,
            "modelVersion": self.version,
            **({"modelUrl": self.url} if self.url else {}),
            "runtime": self.archive.runtime,
            **dict(zip(SNAPSHOT_KEYS, self.tuning, strict=True)),
            "maxRetryTimeoutInSec": own("maxRetryTimeoutInSec", 300),
            "clientTimeoutInMills": own("clientTimeoutInMills", 0),
            "parallelType": own("parallelType", "").lower() if ranks > 1 else "",
            "parallelLevel": ranks if ranks > 1 else 0,
            "deviceType": "gpu" if on_gpu else "cpu",
            **({"deviceIds": device_ids} if device_ids else {}),
            **{key: own(key, False) for key in ("continuousBatching", "useJobTicket", "useVenv")},
            "stateful": own("sequenceBatching", False),
            **{key: own(key, usual) if has_sequences else 0 for key, usual in sequences.items()},
            "loadedAtStartup": loaded_at_startup,
            "workers": self._described_workers(on_gpu),
            "jobQueueStatus": {"remainingCapacity": self._queue_size - pending, "pendingRequests": pending},
        }

    def _described_workers(self, on_gpu: bool) -> list[dict[str, Any]]:
        pids = [*self.host.pids(), *[0] * self.workers][: self.workers]
        started = datetime.fromtimestamp(self._started, timezone.utc).isoformat(timespec="milliseconds")
        return [
            {
                "id": str(number),
                "startTime": started.replace("+00:00", "Z"),
                "status": "READY" if pid else "UNLOADING",
                "memoryUsage": _resident_bytes(pid),
                "pid": pid,
                "gpu": on_gpu,
                "gpuUsage": "N/A",
            }
            for number, pid in enumerate(pids, _FIRST_WORKER_ID)
        ]


def _resident_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return 0
