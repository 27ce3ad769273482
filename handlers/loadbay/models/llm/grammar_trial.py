"""Compiles a grammar in a small process of its own, to learn whether the worker can afford to.

llguidance's limits leave out parts of its compiler, which cannot be interrupted. A few kB of schema, such as
many optional properties with `minProperties`, can take it minutes or gigabytes.
"""

import subprocess
import sys
from functools import lru_cache

_SECONDS, _BYTES = 1, 512 << 20
_PROGRAM = f"""
import resource, sys

sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_SECONDS}, {_SECONDS}))
resource.setrlimit(resource.RLIMIT_AS, ({_BYTES}, {_BYTES}))
LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
"""


@lru_cache(256)
def compiles_cheaply(grammar: str) -> bool:
    """Whether it does so within the limits. It may still be wrong, which the worker's own compile shows."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, sys.path)]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if trial.returncode > 0:
        raise RuntimeError(f"The trial of a grammar failed: {trial.stderr[-300:].decode(errors='replace')}")
    return trial.returncode == 0
