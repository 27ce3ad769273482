"""The memory plan as a table."""

from rich.table import Table
from rich.text import Text

from loadbay.checks.plan import FORK_SERVER_BYTES, WORKER_BYTES, Plan, Row
from loadbay.cli.display import out
from loadbay.failures import counted, human_bytes, printable


def show_plan(plan: Plan) -> None:
    workers = plan.workers
    ranks = f" of {workers.ranks} ranks" if workers.ranks > 1 else ""
    out.print(f"Memory for {counted(workers.count, 'worker')}{ranks} ({workers.reason})")
    table = Table("", "each", "copies", "total", "", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:4]:
        column.justify = "right"

    def add(name: str, size: int, copies: int, note: str = "") -> None:
        table.add_row(Text(printable(name)), human_bytes(size), str(copies), human_bytes(size * copies), note)

    for name, row in plan.models.items():
        size = row.estimate
        add(name, size.bytes - size.cache_bytes, row.copies, _note(row))
        if size.cache_bytes:
            add("  key-value cache", size.cache_bytes, row.copies, _note(row))
        if size.device != "cpu":
            table.add_row("  on each GPU", human_bytes(size.bytes), "", "", style="bold")
        if size.process_bytes:
            each = size.process_bytes // size.replicas
            add("  its own process", each, size.replicas * row.workers, "isolated")
    add("worker runtime", WORKER_BYTES, plan.processes)
    if plan.fork_servers:
        add("fork server", FORK_SERVER_BYTES, plan.fork_servers)
    add("frontend", plan.frontend_bytes, 1)
    lazy = sum(row.total + row.process_total for row in plan.models.values() if row.lazy)
    at_start = f"{human_bytes(plan.required_bytes - lazy)} at start" if lazy else ""
    on_gpus = any(row.estimate.device != "cpu" for row in plan.models.values())
    label = "required on the host" if on_gpus else "required"
    table.add_row(label, "", "", human_bytes(plan.required_bytes), at_start, style="bold")
    table.add_row("available", "", "", human_bytes(plan.room.free), plan.room.place)
    if plan.budget:
        table.add_row("memory_budget", human_bytes(plan.budget), "", "", "for each worker's weights")
    out.print(table, soft_wrap=False)
    out.print()


def _note(row: Row) -> str:
    notes = {"mapped": row.estimate.shared, "file counted above": not row.copies, "lazy": row.lazy}
    notes["on GPUs"] = row.estimate.device != "cpu"
    return ", ".join(note for note, applies in notes.items() if applies)
