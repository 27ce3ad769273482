"""What a frontend tells the engine."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from loadbay.config import Config
from loadbay.config.timeouts import Timeouts
from loadbay.engine.runtime.placement import CPU
from loadbay.host.processes.launcher import Launch
from loadbay.host.state_dir import default_state_dir
from loadbay.models.ranks.rank_group import RankGroup


@dataclass(frozen=True)
class EngineOptions:
    name: str = "models"
    version: str = "1.0"
    """With `name`, what reports and metrics call the archive."""
    device: torch.device = CPU
    ranks: RankGroup = field(default_factory=RankGroup)
    workers: int = 1
    """How many engines share the host's CPUs."""
    server: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The engines of one archive that have the same `server` make one report."""
    batch_size: int | None = None
    timeouts: Timeouts = field(default_factory=Timeouts)
    max_response_bytes: float = math.inf
    """Also how far a stream may run ahead of `Engine.acknowledge`."""
    envelope: str | None = None
    """`json`, `kserve` or `kservev2`, where requests may come in one."""
    stock_errors: bool = False
    """Existing handlers' errors are worded as TorchServe's, and the frontend alone applies `max_queue`."""
    expects_handlers: bool = False
    """Edits will add existing handlers, so a process to fork them from is kept ready."""
    is_restart: bool = False
    """It takes the place of a worker that has died."""
    state_dir: Path = field(default_factory=default_state_dir)
    """Unless the config names one."""
    owns_process: bool = False
    """Then it sets the CPU threads, handles fatal signals, and holds back writers of its files."""
    connection: int | None = None
    """The descriptor of a socket that the frontend closes before it stops this process on purpose."""
    launch: Launch = field(default_factory=Launch)
    """The environment that isolated models start in."""
    on_fatal: Callable[[], None] = lambda: None
    """Called when this process can no longer use its GPU. The frontend should replace it."""
    on_run: Callable[[str], None] = lambda _: None
    """Given a call's id just before a model sees it. Until then, another worker could take the call over."""

    @property
    def archive(self) -> str:
        return f"{self.name}/{self.version}"

    def state_dir_for(self, config: Config) -> Path:
        return config.folder / config.settings.state_dir if config.settings.state_dir else self.state_dir
