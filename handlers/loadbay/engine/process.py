"""Sets up a worker's process, whatever its rank."""

import sys

from loadbay.config import Config
from loadbay.engine.crash.journal import Journal
from loadbay.engine.options import EngineOptions
from loadbay.engine.runtime.threads import take_cpus
from loadbay.host.telemetry.spans import Spans
from loadbay.host.telemetry.tags import tag_lines
from loadbay.host.telemetry.trace import Trace


def set_up_process(config: Config, options: EngineOptions) -> Journal:
    """Gives the journal in which the process records what it is doing."""
    ranks = options.ranks
    ranks.step_timeout = options.timeouts.response
    ranks.join()
    tag_lines(ranks.rank if ranks.size > 1 else None)
    if not ranks.rank:
        Spans.begin(options.archive)
    Trace.begin(config, options.name, ranks.rank)
    if options.owns_process:
        take_cpus(config, options.workers, ranks)
        # The thread that talks to the frontend waits this long for the GIL whenever a model has it.
        sys.setswitchinterval(0.001)
    return Journal(
        options.state_dir_for(config),
        options.timeouts.response,
        rank=ranks.rank,
        owns_process=options.owns_process,
        connection=options.connection,
    )
