"""Shares the `batchSize` slots among the models, under `continuousBatching`.

The frontend passes on no request while every slot is held, and never says that a client has stopped waiting.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from loadbay.failures.request_errors import ModelBusy
from loadbay.frontends.torchserve.rows import BatchRow

# A model may hold this many slots for each that it leaves free.
_HELD_FOR_EACH_FREE = 3
# A model that answers within this time keeps nobody waiting, so its excess waits and is not refused.
_QUICK_SECONDS = 0.1


def admit(
    rows: Sequence[BatchRow],
    slots: int,
    now: float,
    has_own_limit: Callable[[str], bool],
    refuse: Callable[[str, ModelBusy], None],
) -> list[BatchRow]:
    """The rows that may go to their queues now. The others wait for a later round, or are refused."""
    unanswered = [row for row in rows if not row.done]
    held = Counter(row.model for row in unanswered if row.is_submitted)
    oldest = {row.model: row.arrived for row in reversed(unanswered)}
    admitted = []
    for row in unanswered:
        if row.is_submitted:
            continue
        left_free = slots - held.total() - 1
        is_within_share = not held[row.model] or held[row.model] < _HELD_FOR_EACH_FREE * left_free
        if is_within_share or has_own_limit(str(row.model)):
            held[row.model] += 1
            admitted.append(row)
        elif now - oldest[row.model] > _QUICK_SECONDS:
            message = (
                f"{row.model} already has {held[row.model]} of the worker's {slots} slots (`batchSize`), "
                "and the rest are kept for other models. Its `max_queue` would set another limit."
            )
            refuse(row.id, ModelBusy(message))
    return admitted
