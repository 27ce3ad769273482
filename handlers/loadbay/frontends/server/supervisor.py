"""Keeps an archive's workers running."""

import asyncio
import logging
import os
import signal
import time
import uuid
from collections.abc import Callable
from typing import IO, Any

from loadbay.config import CONFIG_NAME
from loadbay.config.document import Document
from loadbay.config.parsing import read_document
from loadbay.failures import LoadError
from loadbay.frontends.server.checks import OwnServer
from loadbay.frontends.server.messages import Served, Start
from loadbay.frontends.server.worker_process import WorkerProcess
from loadbay.host.backoff import Backoff
from loadbay.host.gpus import VISIBLE, visible_count

log = logging.getLogger("loadbay")


class Supervisor:
    def __init__(
        self,
        served: Served,
        max_response_bytes: int,
        log_file: IO[bytes],
        on_message: Callable[[WorkerProcess, Any], None],
        on_end: Callable[[WorkerProcess, str], None],
    ) -> None:
        """`on_end` is told of each worker that has ended, and how."""
        self._served, self._max_response_bytes, self._log_file = served, max_response_bytes, log_file
        self._on_message, self._on_end = on_message, on_end
        self.document = _read(served)
        self.deployment = OwnServer().deployment(self.document)
        self.server_id = f"{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self.workers: dict[int, WorkerProcess] = {}
        self.deaths = 0
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def wanted(self) -> int:
        return len(self._tasks)

    async def resize(self, count: int) -> None:
        """Workers that go get no new calls, and finish those that they have."""
        numbers = range(len(self._tasks), count)
        self._tasks += (asyncio.create_task(self._keep_running(number, count)) for number in numbers)
        leaving, self._tasks = self._tasks[count:], self._tasks[:count]
        for task in leaving:
            task.cancel()
        await asyncio.gather(*leaving, return_exceptions=True)

    async def _keep_running(self, number: int, count: int) -> None:
        backoff, is_restart = Backoff(0.25, 30, immediate_retries=1, healthy_seconds=60), False
        while True:
            await self._run_once(number, count, is_restart)
            self.deaths, is_restart, delay = self.deaths + 1, True, backoff.failed()
            log.warning("loadbay: worker-%d starts again in %g s", number, delay)
            await asyncio.sleep(delay)

    async def _run_once(self, number: int, count: int, is_restart: bool) -> None:
        gpu, variables = self._environment(number)
        start = Start(
            self._served,
            self.server_id,
            number,
            count,
            uuid.uuid4().hex,
            0,
            self.deployment.ranks,
            gpu,
            self._max_response_bytes,
            is_restart,
        )
        self.workers[number] = worker = WorkerProcess(start, self._on_message)
        how = "was stopped"
        try:
            worker.spawn(variables, self._log_file)
            log.info("loadbay: worker-%d of %s has the pid %d", number, self._served.archive, worker.pid)
            how = _ending(await worker.run())
            log.error("loadbay: worker-%d %s", number, how)
        except OSError as error:
            log.error("loadbay: worker-%d could not be started: %s", number, error)
        except asyncio.CancelledError:
            await self._let_finish(worker)
            raise
        finally:
            if self.workers.get(number) is worker:
                del self.workers[number]
            self._on_end(worker, how)
            await worker.close()

    async def _let_finish(self, worker: WorkerProcess) -> None:
        del self.workers[worker.start.worker]
        deadline = time.monotonic() + self.deployment.response_timeout
        while worker.calls and worker.is_alive and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _environment(self, number: int) -> tuple[int | None, dict[str, str]]:
        """The worker's GPU, and its variables. Workers take the GPUs in turn."""
        deployment = self.deployment
        variables = {name: value for name, value in os.environ.items() if name != "LOADBAY_KEY"}
        if deployment.sets_threads:
            variables["OMP_NUM_THREADS"] = str(self.document.top_level("torchrun", {})["OMP_NUMBER_THREADS"])
        count = visible_count()
        if count == 0 or deployment.device_type == "cpu":
            return None, variables
        each = deployment.gpus_per_worker
        pool = deployment.gpu_ids or range(count or each or 1)
        if not each:
            return pool[number % len(pool)], variables
        names = variables[VISIBLE].split(",") if VISIBLE in variables else []
        owned = dict.fromkeys(pool[(number * each + place) % len(pool)] for place in range(each))
        return 0, variables | {
            VISIBLE: ",".join(names[gpu] if gpu < len(names) else str(gpu) for gpu in owned)
        }


def _read(served: Served) -> Document:
    path = served.folder / (served.config_name or CONFIG_NAME)
    try:
        return read_document(path)
    except LoadError:  # The worker's check says what is wrong with it.
        return Document(path)


def _ending(status: int) -> str:
    if -status in set(signal.Signals):
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"
