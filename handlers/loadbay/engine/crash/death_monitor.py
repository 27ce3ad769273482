"""A small process that outlives a worker by a moment, to record how it ended.

A crash, the kernel's out-of-memory kill and an operator's stop can all be the same SIGKILL. What differs is
that the frontend closes the worker's socket before it kills it, so the monitor keeps a copy of that socket.

This file is run as a script, and imports almost nothing, so that it starts at once and stays small.
"""

import os
import select
import signal
import struct
import sys
import time

DIED, STOPPED, STUCK = "died", "stopped", "stuck"
CALL_ROW = struct.Struct("Qd240s")
"""A thread, the deadline of its call, and the name of the model's mark."""

_HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_RACE_MILLISECONDS = 150
_EXIT_SECONDS = 5
# Time for a timeout to be handled in Python, before the monitor concludes that it cannot be.
_SLACK_SECONDS = 2


def watch(worker: int, connection: int, heartbeat: str, calls: str, ending: str) -> None:
    """Standard input closes when `worker` ends. Write how it ended, and for how long it had been silent."""
    # When a rank dies, torchrun sends this to the process group of each other rank.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hang_up, either = select.poll(), select.poll()
    either.register(0, select.POLLIN)
    if connection >= 0:
        for poll in (hang_up, either):
            poll.register(connection, _HANG_UP)
    # A process that the worker has forked keeps the pipe open.
    is_stuck = False
    while not is_stuck and not either.poll(1000) and os.getppid() == worker:
        is_stuck = connection >= 0 and _is_stuck(heartbeat, calls)
        if is_stuck:
            os.kill(worker, signal.SIGUSR1)  # faulthandler writes the stacks.
            time.sleep(0.1)
            os.kill(worker, signal.SIGKILL)
    # A worker that holds the GIL cannot see that its server has gone, and would keep its memory.
    if os.getppid() == worker and not select.select([0], [], [], _EXIT_SECONDS)[0]:
        os.kill(worker, signal.SIGKILL)
    try:
        silent = time.time() - os.stat(heartbeat).st_mtime  # noqa: PTH116
    except FileNotFoundError:
        return  # The worker has exited in good order.
    how = STUCK if is_stuck else STOPPED if hang_up.poll(_RACE_MILLISECONDS) else DIED
    with open(f"{ending}.draft", "w") as file:  # noqa: PTH123
        file.write(f"{how} {silent}")
    os.replace(f"{ending}.draft", ending)  # noqa: PTH105
    # When this socket closes, TorchServe hangs up on all ranks. Their monitors would take that for a stop.
    time.sleep(_RACE_MILLISECONDS / 1000)


def _is_stuck(heartbeat: str, calls: str) -> bool:
    """Whether a call holds the GIL past its timeout. During a load, that may be the load's doing."""
    folder, worker = os.path.split(calls.removesuffix("calls"))
    try:
        if time.time() - os.stat(heartbeat).st_mtime < _SLACK_SECONDS:  # noqa: PTH116
            return False
        with open(calls, "rb") as file:  # noqa: PTH123
            deadlines = [deadline for thread, deadline, _ in CALL_ROW.iter_unpack(file.read()) if thread]
        is_loading = any(name.startswith(worker) and name.endswith(".json") for name in os.listdir(folder))  # noqa: PTH208
    except (OSError, struct.error):
        return False
    return not is_loading and any(deadline + _SLACK_SECONDS < time.monotonic() for deadline in deadlines)


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:6])
    if script := sys.argv[6:]:  # It ends what the worker's models have started.
        os.execv(sys.executable, [sys.executable, "-I", "-S", *script])
