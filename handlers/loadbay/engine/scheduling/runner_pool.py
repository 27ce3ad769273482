"""The threads that run models. Each has a pool of CPU threads of its own, so as few are made as will do."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Runner:
    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def start(self) -> "Runner":
        threading.Thread(target=self._run, name="loadbay-runner", daemon=True).start()
        return self

    def run(self, work: Callable[[], None]) -> None:
        self._work.put(work)

    def stop(self) -> None:
        """The thread ends after the work that it has been given."""
        self._work.put(None)

    def _run(self) -> None:
        while work := self._work.get():
            work()
            del work


class RunnerPool:
    def __init__(self) -> None:
        self._idle: list[Runner] = []

    def take(self) -> Runner:
        try:
            return self._idle.pop()
        except IndexError:
            return Runner().start()

    def give_back(self, runner: Runner) -> None:
        self._idle.append(runner)

    def stop(self) -> None:
        while self._idle:
            self._idle.pop().stop()
