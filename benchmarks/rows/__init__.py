"""Each row takes a plan and returns a result. Its docstring is its title."""

from benchmarks.rows.footprint import archives, large, small, workers
from benchmarks.rows.handler_processes import crash, evictions
from benchmarks.rows.huggingface import huggingface
from benchmarks.rows.lazy_models import budget, scaling
from benchmarks.rows.llm import llm
from benchmarks.rows.neighbours import neighbours
from benchmarks.rows.open_loop import open_loop
from benchmarks.rows.overhead import overhead
from benchmarks.rows.quantised import gguf
from benchmarks.rows.releases import releases
from benchmarks.rows.scaling_replicas import burst
from benchmarks.rows.speed import bfloat16, handler, mixed, tiny

ROWS = {
    row.__name__: row
    for row in (
        small,
        archives,
        crash,
        evictions,
        tiny,
        handler,
        overhead,
        workers,
        large,
        mixed,
        bfloat16,
        neighbours,
        open_loop,
        budget,
        scaling,
        huggingface,
        releases,
        burst,
        llm,
        gguf,
    )
}
