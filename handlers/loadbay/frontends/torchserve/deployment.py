"""How many processes TorchServe starts for an archive, by the rules of its frontend."""

from dataclasses import dataclass

from loadbay.config import Config
from loadbay.host.gpus import frontend_gpu_count
from loadbay.host.processors import cpu_count
from loadbay.host.properties import default_properties, server_number


@dataclass(frozen=True)
class Workers:
    count: int
    ranks: int
    """Processes in each worker."""
    reason: str

    @property
    def is_guess(self) -> bool:
        """A server's own default may be set where a check cannot see it."""
        return self.reason.startswith("TorchServe's")


def count_workers(config: Config) -> Workers:
    least, most = max(1, config.frontend("minWorkers", 1)), config.frontend("maxWorkers", 0)
    ranks = config.document.ranks
    if most >= least and config.frontend("minWorkers", -1) != -1:
        return Workers(least, ranks, "minWorkers")
    if default := server_number(default_properties(), "default_workers_per_model", 0):
        return Workers(default, ranks, "default_workers_per_model")
    gpus = frontend_gpu_count()
    return Workers(gpus or cpu_count(), ranks, f"TorchServe's default of one per {'GPU' if gpus else 'CPU'}")
