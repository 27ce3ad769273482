"""Memory, disk and permissions."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_USE_LESS_MEMORY = (
    "Lower minWorkers and maxWorkers, set `load: lazy` on some models, or give the host more memory."
)
_GIVE_ACCESS = (
    "Give the server's user access to {file} and its folder (a mount keeps the host's owner), or "
    "point TMPDIR, HF_HOME or LOG_LOCATION at a writable folder."
)

ROWS = (
    Signature(
        Kind.DISK_FULL,
        """
        unable to write to file </torch_
        insufficient shared memory
        out of shared memory
        failed to extend /dev/shm
        posix_fallocate failed * No space left
        unable to allocate shared memory
        No space left on device * /dev/shm
        /dev/shm * No space left on device
        killed by signal: Bus error
        """,
        message="Shared memory is full.",
        hint="Enlarge /dev/shm, which has 64 MB in a container: `--shm-size=1g` or `--ipc=host` in Docker, "
        "or an emptyDir with `medium: Memory` in Kubernetes.",
        source="torch, NCCL",
        retryable=True,
    ),
    Signature(
        Kind.DEVICE_MEMORY,
        "out of resource: shared memory",
        message="A kernel needs more on-chip shared memory than this GPU has.",
        hint="This is not /dev/shm. Lower the kernel's block size or `num_stages`, or choose another "
        "attention backend.",
        source="The Triton compiler",
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        paging file is too small
        WinError 1455
        os error 1455
        """,
        message="Windows has too little virtual memory.",
        hint="Enlarge the paging file (Advanced system settings, Performance, Virtual memory) on a drive "
        "with room, or start fewer workers: each one loads CUDA's libraries.",
        source="Windows",
        retryable=True,
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        can't start new thread
        pthread_create failed
        Thread creation failed
        unable to create native thread
        """,
        message="The process could not start a thread.",
        hint="Raise the limit on processes (`ulimit -u`, --pids-limit) or on memory, or lower "
        "OMP_NUM_THREADS. Docker before 20.10.10 also refuses threads to new images: upgrade it.",
        source="CPython, OpenBLAS, OpenMP, the JVM",
        retryable=True,
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        "cannot enable executable stack as shared object requires",
        message="The C library refuses a library that asks for an executable stack.",
        hint="Upgrade {package}, or run `patchelf --clear-execstack` on {shared_library}. glibc refuses "
        "these since 2.41.",
        source="glibc's loader",
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        DefaultCPUAllocator * allocate
        Cannot allocate memory (12)
        Cannot allocate memory (os error 12)
        Errno 12
        not enough memory: you tried to allocate
        Can't allocate memory: you tried to allocate
        Unable to allocate * for an array
        std::bad_alloc
        memory allocation of * bytes failed
        cudaHostAlloc failed
        ERROR_OUT_OF_HOST_MEMORY
        Memory malloc failed
        failed to map segment from shared object
        OpenBLAS * Memory allocation
        Ray * node running low on memory
        java.lang.OutOfMemoryError
        insufficient memory for the Java Runtime
        """,
        message="The host ran out of memory.",
        hint=_USE_LESS_MEMORY,
        source="torch, NumPy, libstdc++, glibc, MindSpore",
        retryable=True,
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        Out of memory: Kill
        Out of memory: Killed process
        invoked oom-killer
        oom-kill:constraint
        oom_kill event
        oom_kill events
        Reason: OOMKilled
        OOMKilled: true
        was OOMKilled
        """,
        message="The kernel killed the process for want of memory.",
        hint="Raise the container's memory limit, or lower minWorkers and maxWorkers.",
        source="Linux mm/oom_kill.c, Kubernetes, Slurm",
        retryable=True,
    ),
    Signature(
        Kind.DEVICE_MEMORY,
        """
        CUDA out of memory
        HIP out of memory
        XPU out of memory
        NPU out of memory
        MPS backend out of memory
        CUDA error * out of memory
        CUDA runtime error * out of memory
        CUDA failure * out of memory
        CUDA failed with error out of memory
        HIP error: out of memory
        CUDA_ERROR_OUT_OF_MEMORY
        cudaErrorMemoryAllocation
        cudaMalloc failed
        hipErrorOutOfMemory
        HSA_STATUS_ERROR_OUT_OF_RESOURCES
        CUBLAS_STATUS_ALLOC_FAILED
        HIPBLAS_STATUS_ALLOC_FAILED
        CUDNN_STATUS_ALLOC_FAILED
        DEVICE_ALLOCATION_FAILED
        OUT_OF_DEVICE_MEMORY
        PI_ERROR_OUT_OF_RESOURCES
        UR_RESULT_ERROR_OUT_OF_RESOURCES
        torch.OutOfMemoryError
        cuda.OutOfMemoryError
        OutOfMemoryError: Allocation on device
        Allocation on device * would exceed allowed memory
        CUDA calloc * out of memory
        Failed to allocate memory for requested buffer of size
        unable to allocate CUDA0 buffer
        Cuda Runtime (out of memory)
        OOM when allocating tensor
        Out of memory while trying to allocate
        Not enough memory on device
        Invalid buffer size: {requested_bytes}
        RESOURCE_EXHAUSTED * allocate
        RESOURCE_EXHAUSTED * memory
        Memory not enough: current free memory
        Memory pool not enough
        memory isn't enough and alloc failed
        graph dynamic mem offset * device mem pool offset
        alloc size * is more than total mem size
        Malloc device memory failed
        ACL_ERROR_RT_MEMORY_ALLOCATION
        EL0004
        NVML_SUCCESS == r INTERNAL ASSERT FAILED * CUDACachingAllocator
        CUBLAS failure 3
        Some modules are dispatched on the CPU or the disk
        trying to offload the whole model to the disk
        """,
        message="The device has too little free memory.",
        hint="Check what else holds {device}. Lower minWorkers and maxWorkers, use a smaller dtype or "
        "batch, or serve fewer models on it.",
        source="torch, the CUDA, ROCm and Level Zero libraries, torch_npu, MindSpore, XLA",
        retryable=True,
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        MemoryError
        Cannot allocate memory
        """,
        message="The host ran out of memory.",
        hint=_USE_LESS_MEMORY,
        source="CPython, errno",
        priority=Priority.GENERAL,
        retryable=True,
    ),
    Signature(
        Kind.HOST_MEMORY,
        "System out of memory",
        message="The worker ran out of memory.",
        hint="Lower minWorkers and maxWorkers. TorchServe says this of a GPU's memory too.",
        source="TorchServe",
        priority=Priority.SYMPTOM,
        retryable=True,
    ),
    Signature(
        Kind.DISK_FULL,
        """
        No space left on device
        Disk quota exceeded
        not enough space on the disk
        Not enough disk space
        PytorchStreamWriter failed writing file
        Errno 28
        Errno 122
        os error 28
        os error 122
        """,
        message="The disk is full.",
        hint="Free some space, or move TMPDIR and HF_HOME to a larger disk.",
        source="errno, torch",
        retryable=True,
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        """
        getpwuid(): uid not found
        No username set in the environment
        KeyError: 'USER'
        KeyError: 'LOGNAME'
        """,
        message="The process runs under a user id that has no name.",
        hint="Set USER to any name and HOME to a writable folder, or add the user to /etc/passwd.",
        source="CPython's pwd and getpass, which torch uses to name its caches",
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        "cannot cache function * no locator available",
        message="Numba has no folder where it may write its cache.",
        hint="Point NUMBA_CACHE_DIR, or HOME, at a writable folder.",
        source="Numba",
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        """
        Could not determine home directory
        Can't determine home directory
        KeyError: 'HOME'
        Permission denied: '/.cache
        Permission denied: '/.config
        Permission denied: '/.local
        Permission denied: '/.triton
        Permission denied: '/nonexistent
        Read-only file system: '/home
        Read-only file system: '/root
        Read-only file system: '/.cache
        """,
        message="The process has no home folder that it may write.",
        hint="Libraries keep their caches there. Point HOME at a writable folder, such as an emptyDir, or "
        "give the user access to {file}.",
        source="CPython, errno",
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        "No usable temporary directory found",
        message="The process has no temp folder that it may write.",
        hint="Mount a writable folder at /tmp, or point TMPDIR at one. A full disk does this too.",
        source="CPython",
        retryable=True,
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        """
        PermissionError
        Errno 13
        Errno 30
        WinError 5
        FileNotFoundException * Permission denied
        os error 13
        AccessDeniedException
        Model store * not readable
        Call to * failed Permission denied
        """,
        message="The worker may not read or write a file that it needs.",
        hint=_GIVE_ACCESS,
        source="errno, Java NIO, NCCL",
    ),
    Signature(
        Kind.PERMISSION_DENIED,
        """
        Permission denied
        Read-only file system
        """,
        message="The worker may not read or write a file that it needs.",
        hint=_GIVE_ACCESS,
        source="errno",
        priority=Priority.GENERAL,
    ),
    Signature(
        Kind.DISK_FULL,
        """
        Error while creating shared memory segment
        Error while attaching to shared memory segment
        """,
        message="NCCL could not get shared memory.",
        hint="Most often /dev/shm is too small, at 64 MB in a container: use `--shm-size=1g` or "
        "`--ipc=host` in Docker, or an emptyDir with `medium: Memory` in Kubernetes.",
        source="NCCL",
        priority=Priority.SYMPTOM,
        retryable=True,
    ),
)
