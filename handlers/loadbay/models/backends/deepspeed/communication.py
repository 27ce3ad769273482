"""Joins the ranks in a process group, and sets up DeepSpeed's shared-memory all-reduce."""

import logging
import os
import shutil
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from loadbay.config import ModelSpec
from loadbay.failures import LoadError, summary
from loadbay.host.private import private, using_private
from loadbay.models.backends.deepspeed.importing import import_deepspeed
from loadbay.models.backends.deepspeed.machine import RANK_SHARED_BYTES, SHARED_MEMORY, SHM_OP
from loadbay.models.backends.deepspeed.native_ops import build_op
from loadbay.models.ranks.all_reduce import use_shared_memory
from loadbay.models.ranks.process_group import LOOPBACK, init_process_group, open_store
from loadbay.models.ranks.rank_calls import RankState
from loadbay.models.ranks.rank_channels import RankChannels
from loadbay.models.ranks.rank_group import POLL_SECONDS

log = logging.getLogger("loadbay")

# DeepSpeed's `vector_kernel_level` that each type needs: AVX2, or AVX-512.
_SHM_LEVELS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 2}
_COMPATIBLE_OPS = "deepspeed.ops.__compatible_ops__"

_connecting = threading.Lock()
_joined = threading.Event()


def connect_ranks(channels: RankChannels, spec: ModelSpec) -> None:
    """Open a model's channels. The worker's first load also forms the process group, and others wait."""
    while not _connecting.acquire(timeout=POLL_SECONDS):
        pass
    try:
        channels.open(spec)
        if not _joined.is_set():
            shm = all(channels.call_independently(can_share_memory))
            channels.call_together(join_group, open_store(channels.state.group), shm)
            _joined.set()
    finally:
        _connecting.release()


def can_share_memory(state: RankState) -> bool:
    """Whether this rank can use DeepSpeed's shared-memory all-reduce, which is compiled once on a host."""
    import_deepspeed(for_gpu=state.device.type != "cpu")
    # Its first use probes every op for seconds, which in `join_group` would count against a step's limit.
    private("deepspeed", _COMPATIBLE_OPS)
    if state.device.type != "cpu":
        return False
    builder = private("deepspeed", "deepspeed.ops.op_builder.cpu.ShareMemCommBuilder")
    try:
        if shutil.disk_usage(SHARED_MEMORY).free < state.group.size * RANK_SHARED_BYTES:
            raise OSError(f"{SHARED_MEMORY} has less than {RANK_SHARED_BYTES >> 20} MiB free for each rank")
        build_op(builder())
    except LoadError:
        raise
    except Exception as error:  # a compiler can fail in any way
        cause = summary(error)
        log.warning("loadbay: the ranks will use gloo, which is slower than shared memory: %s", cause)
        return False
    return True


def join_group(state: RankState, port: int, shm: bool) -> None:
    """Every rank calls this at once, with the same `port` and `shm`."""
    # Without LOCAL_SIZE the first all-reduce segfaults. The other two only name the segments.
    os.environ.update(LOCAL_SIZE=str(state.group.size), MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    private("deepspeed", _COMPATIBLE_OPS)[SHM_OP] = shm
    init_process_group(state.group, state.device, port)
    try:
        _map_shared_memory(timedelta(seconds=state.group.step_timeout / 2))
    finally:
        dist.all_reduce(torch.zeros(1, device=state.device))  # Even after a failure, since others wait here.
        # Every rank has mapped the segments by now. Once unlinked, they are freed when the last rank ends.
        for segment in SHARED_MEMORY.glob(f"deepspeed_allreduce_buffer_{os.getuid()}_{LOOPBACK}_{port}_*"):
            segment.unlink(missing_ok=True)


def _map_shared_memory(timeout: timedelta) -> None:
    with using_private("deepspeed", "deepspeed.comm.torch.TorchBackend"):
        from deepspeed.comm.torch import TorchBackend

        backend = TorchBackend(dist.get_backend(), timeout, None)
        if backend.shm_comm_op:
            level = getattr(backend, "shm_vector_kernel_level", 1)
            dtypes = [dtype for dtype, needed in _SHM_LEVELS.items() if level >= needed]
            use_shared_memory(torch.ops.deepspeed.inference_all_reduce_, dtypes)
