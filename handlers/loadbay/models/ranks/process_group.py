"""torch's process group for a worker's ranks, which is made once and serves every model."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from loadbay.models.ranks.rank_group import RankGroup

LOOPBACK = "127.0.0.1"


def open_store(group: RankGroup) -> int:
    """On rank 0, open the store through which the ranks find each other. Returns its port."""
    listener = socket.create_server((LOOPBACK, 0))  # By default a store listens on every interface.
    port: int = listener.getsockname()[1]
    group.store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return port


def init_process_group(group: RankGroup, device: torch.device, port: int) -> None:
    """Every rank calls this at once, with the port of rank 0's store."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if dist.is_initialized():  # by an earlier try that failed
        dist.destroy_process_group()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = TCPStore(LOOPBACK, port, timeout=timedelta(seconds=group.step_timeout / 2))
    backends = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() and torch.cuda.is_available() else "gloo"
    dist.init_process_group(backends, store=store, rank=group.rank, world_size=group.size)
