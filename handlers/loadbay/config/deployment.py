"""How a frontend runs a config. The frontend reads its own keys, and everything else reads this."""

from dataclasses import dataclass

from loadbay.failures import Failure


@dataclass(frozen=True)
class Workers:
    count: int = 1
    ranks: int = 1
    """Processes in each worker."""
    reason: str = "the default"
    is_guess: bool = False
    """The server may set another count where a check cannot see it."""


@dataclass(frozen=True)
class Deployment:
    workers: Workers = Workers()
    batch_size: int = 1
    response_timeout: float = 120
    device_type: str = ""
    """`cpu`, `gpu`, or empty for whichever the host has."""
    gpu_ids: tuple[int, ...] = ()
    """The GPUs that workers are given. Empty for all."""
    gpus_per_worker: int = 0
    """How many GPUs a parallel worker owns and sees. 0 for any other, which sees all and owns one."""
    sets_threads: bool = False
    """The config says how many CPU threads each process gets."""
    rank_failures: tuple[Failure, ...] = ()
    """Why no model can be split over the ranks."""
    frontend_bytes: int = 0
    keys: tuple[str, ...] = ()
    """The frontend's own top-level keys. A change to one needs a new worker."""

    @property
    def ranks(self) -> int:
        return self.workers.ranks
