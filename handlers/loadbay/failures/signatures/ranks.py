"""Ranks that cannot split a model, or cannot reach each other."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_parallelism = partial(Signature, Kind.PARALLELISM)

ROWS = (
    _parallelism(
        """
        peer access is not supported between these two devices
        cudaErrorPeerAccessUnsupported
        Cuda failure 217
        """,
        message="The GPUs cannot reach each other's memory.",
        hint="Set NCCL_P2P_DISABLE=1. `nvidia-smi topo -p2p r` shows the pairs that can.",
        source="CUDA, NCCL",
    ),
    _parallelism(
        "Duplicate GPU detected",
        message="Two ranks are on one GPU.",
        hint="Start no more ranks than there are GPUs, and call `torch.cuda.set_device(LOCAL_RANK)` in each.",
        source="NCCL",
    ),
    _parallelism(
        """
        server socket has failed to listen
        DistNetworkError * address already in use
        EADDRINUSE
        """,
        message="The ranks' rendezvous port is taken.",
        hint="Stop the earlier run that holds {port}, or choose another with --master-port or "
        "`rdzv-endpoint`.",
        source="torch",
    ),
    _parallelism(
        """
        initialize the default process group twice
        parallel group is already initialized
        """,
        message="The ranks' group was formed twice in one process.",
        hint="Form it only once, or destroy it first. Give each engine its own process.",
        source="torch, Megatron",
    ),
    _parallelism(
        """
        doesn't have NCCL built in
        use_libuv was requested
        unsupported gloo device
        """,
        message="This build of torch lacks the transport that the ranks use.",
        hint="On Windows, macOS or a CPU, use the `gloo` backend, and set USE_LIBUV=0.",
        source="torch",
    ),
    _parallelism(
        """
        divisible by * mp_size
        divisible by * tp_size
        divisible by * world size
        divisible by * parallel size
        divisible by the number of GPUs
        world size of * but the current world size
        Loading a checkpoint for MP
        Invalid checkpoint count
        AutoTP not supported for model
        Not able to determine model policy automatically
        No default policy found
        AutoTP cannot shard
        AutoTP does not support
        Invalid checkpoints and world size
        is different from saved mp_world_size
        Invalid ep_size
        Cannot determine the attention head count
        Merging tensors is not allowed here
        pipeline parallelism is currently not supported
        """,
        message="The model or its checkpoint cannot be split over this number of ranks.",
        hint="Set the number of ranks (nproc-per-node, or the tensor-parallel size) to a divisor of the "
        "attention heads, and to the count that a split checkpoint was saved for.",
        source="DeepSpeed, Megatron",
    ),
    _parallelism(
        """
        Error initializing torch.distributed
        Default process group has not been initialized
        Unable to find address for
        Cannot resolve * to a (local) address
        no socket interface found
        No rendezvous handler for
        ss1.ss_family == ss2.ss_family
        KeyError: 'LOCAL_RANK'
        KeyError: 'RANK'
        KeyError: 'WORLD_SIZE'
        """,
        message="The ranks could not form a group.",
        hint="Start them with torchrun (`parallelType: tp`), each on its own device, with a free rendezvous "
        "port.",
        source="torch, NCCL",
    ),
    _parallelism(
        """
        NCCL error
        ncclSystemError
        ncclInternalError
        ncclUnhandledCudaError
        ncclRemoteError
        NCCL communicator was aborted
        HCCL error
        HCCL function error
        gloo/transport
        Connection closed by peer
        gloo * Connection reset by peer
        gloo * Timed out waiting
        gloo::IoException
        gloo::EnforceNotMet
        connectFullMesh failed
        Watchdog caught collective operation timeout
        Timed out initializing process group
        waiting for clients * joined
        client socket has timed out
        DistBackendError
        DistStoreError
        DistNetworkError
        RendezvousConnectionError
        RendezvousTimeoutError
        """,
        message="A rank lost its peers.",
        hint="Look for an earlier failure on another rank. If there is none, NCCL_DEBUG=INFO tells apart a "
        "small /dev/shm (--shm-size), GPUs that cannot reach each other (NCCL_P2P_DISABLE=1) and a wrong "
        "interface (NCCL_SOCKET_IFNAME).",
        source="torch, NCCL, gloo",
        priority=Priority.SYMPTOM,
        retryable=True,
    ),
)
