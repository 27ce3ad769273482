"""A worker that times out or dies."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

ROWS = (
    Signature(
        Kind.CRASHED,
        """
        Illegal instruction
        SIGILL
        exitcode: -4
        exit code 132
        exited with code 132
        0xc000001d
        """,
        message="The process died on an instruction that this CPU lacks.",
        hint="The build needs instructions, such as AVX2 or AVX-512, that this CPU lacks: compare `lscpu`. "
        "Install or compile a build for this CPU, and in a virtual machine or emulator pass the host's CPU "
        "through.",
        source="The kernel, torchrun, Docker",
        priority=Priority.SYMPTOM,
        details={"signal": "SIGILL"},
    ),
    Signature(
        Kind.CRASHED,
        """
        Bus error
        SIGBUS
        exitcode: -7
        exit code 135
        """,
        message="The process died on memory that it had mapped.",
        hint="Most often /dev/shm is full: see `df /dev/shm`, and raise `--shm-size`. If it has room, a "
        "mapped file was overwritten or truncated.",
        source="The kernel, torchrun, Docker",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.TIMEOUT,
        """
        Backend worker did not respond in given time
        Backend worker startup time out
        Worker failed to initialize within
        Worker did not load the model within
        """,
        message="The worker did not load in the time allowed.",
        hint="Raise startupTimeout (responseTimeout before TorchServe 0.12), or find what the "
        "load waits for.",
        source="TorchServe",
        retryable=True,
    ),
    Signature(
        Kind.CRASHED,
        """
        Signal 9 (SIGKILL)
        Signals.SIGKILL
        exitcode: -9
        return code = -9
        exit status 137
        Exited (137)
        was sent SIGKILL
        exit code 137
        Killed $
        Killed python
        signal: killed
        exited with code 137
        """,
        message="The process was killed.",
        hint="The kernel does this when memory runs out: look in dmesg, or for OOMKilled in the container's "
        "state.",
        source="torchrun, subprocess, Docker",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.CRASHED,
        """
        Fatal Python error
        Segmentation fault
        core dumped
        SIGSEGV
        SIGABRT
        exitcode: -11
        exit code 139
        exited with code 139
        Windows fatal exception
        0xC0000005
        terminate called after throwing
        terminating with uncaught exception
        terminating due to uncaught exception
        double free or corruption
        free(): invalid pointer
        """,
        message="The process died in native code.",
        hint="Load the model alone under `python -X faulthandler`, and check that its extensions were built "
        "for this torch.",
        source="CPython faulthandler, glibc, libstdc++, torchrun",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.CRASHED,
        """
        Worker died
        Backend worker process died
        500 - Unknown exception
        ChildFailedError
        """,
        message="The worker died, and left no cause in the log.",
        hint="Look first for a Python traceback in logs/model_log.log. If there is none, it was the kernel's "
        "out-of-memory kill, which dmesg shows, or a segfault, which PYTHONFAULTHANDLER=1 shows.",
        source="TorchServe",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.CRASHED,
        """
        Failed to start workers for model
        Backend stream closed
        See root cause above
        See stack trace for the root cause
        BrokenProcessPool
        """,
        message="A worker ended while it started, and this text does not say why.",
        hint="The cause is in the worker's own lines, earlier in the server's log. If there are none, it "
        "was most likely killed for want of memory: look in dmesg, and at the size of /dev/shm.",
        source="TorchServe, process pools",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.CRASHED,
        """
        OMP: Error #15
        MKL_THREADING_LAYER=INTEL is incompatible
        """,
        message="Two OpenMP runtimes were loaded into one process.",
        hint="Install torch and NumPy from one source, conda or pip. MKL_THREADING_LAYER=GNU, or as a last "
        "resort KMP_DUPLICATE_LIB_OK=TRUE, works around it.",
        source="Intel OpenMP, MKL",
    ),
)
