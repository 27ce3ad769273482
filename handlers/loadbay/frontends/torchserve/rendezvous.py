"""`rdzv-backend: loadbay`, with which torchrun starts one host's ranks without listening on any port.

Its own backends listen on every interface, whatever their endpoint. The backend is the one setting that an
archive can choose, and torchrun finds this one through an entry point in setup.py.
"""

from collections.abc import Callable

from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous.api import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)


class OneHost(RendezvousHandler):
    """torchrun has no other host to meet, so its store stays in its own memory."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        if parameters.max_nodes != 1:
            raise ValueError("`rdzv-backend: loadbay` is for one host. Remove `nnodes`.")
        self._run_id = parameters.run_id

    def next_rendezvous(self) -> RendezvousInfo:
        store = HashStore()
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo.build(0, store, "127.0.0.1"))

    def get_backend(self) -> str:
        return "loadbay"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


def backend() -> Callable[[RendezvousParameters], RendezvousHandler]:
    return OneHost
