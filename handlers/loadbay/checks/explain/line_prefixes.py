"""Who wrote a line, from the prefixes that TorchServe, torchrun and loadbay put before it."""

import re
from typing import NamedTuple

# log4j's `%d [%-5p] %t %c - %m`, behind whatever a container's runtime added.
# A line that someone quoted may have lost its time.
_TORCHSERVE = re.compile(
    r"(?:\d,\d{3} \[[A-Z ]{5}\]|\[[A-Z]{4,5} ?\](?= W-\d| \S{1,60} org\.pytorch))"
    r" (\S+) +(?:\S+ )??(\S+) -(?: |$)"
)
_WORKER = re.compile(r"(W-\d+-(.+?)(?:_[^_]+?)?)(?:-(stdout|stderr))?")
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})(?: [\w.-]+)?\]:(?: (?=\S|  ))?")
_MODEL = re.compile(
    r"\[(?!(?:[A-Z]{4,8}|error|warn|warning|info|stderr|stdout|\d+)\])([\w.-]{1,200})\]:(?: |$)"
)
_REQUEST = re.compile(
    r"\[(?:rank(\d{1,6}) )?(?:([\w.-]{1,200}) )?request=[^\s\[\]]{1,4000}(?: \+\d{1,9})?\]:(?: |$)"
)
_TRAFFIC = ("ACCESS_LOG", "TS_METRICS", "MODEL_METRICS")


class Source(NamedTuple):
    """One stream of lines. A worker's `pipe` is None for what the frontend says about it."""

    worker: str | None = None
    archive: str | None = None
    pipe: str | None = None
    rank: int = 0
    model: str | None = None  # one that runs in a process of its own, or that is answering a request
    in_request: bool = False


class Line(NamedTuple):
    source: Source
    text: str
    is_routine: bool  # TorchServe's frontend logged it, and not as an error of its own


def split(line: str, previous: Source) -> Line:
    """The line's source and its text. A line with no prefix, as in a Java stack trace, keeps `previous`."""
    source = Source(*previous[:3]) if previous.rank or previous.model or previous.in_request else previous
    is_routine = False
    if record := _TORCHSERVE.search(line, 0, 500):
        worker = _WORKER.fullmatch(record[1])
        source = Source(worker[1], worker[2], worker[3]) if worker else Source()
        is_error = record[1] == "main" and "[ERROR]" in record[0]
        is_routine = source.pipe is None and not is_error
        line = "" if record[2] in _TRAFFIC else line[record.end() :]
        if is_error:
            line = f"ERROR: {line}"
    if "request=" in line and (tag := _REQUEST.search(line, 0, 4500)):
        source = source._replace(rank=int(tag[1] or 0), model=tag[2], in_request=True)
        return Line(source, line[tag.end() :], is_routine)
    if not _RANK.match(line) and (model := _MODEL.match(line)):
        source, line = source._replace(model=model[1]), line[model.end() :]
    if rank := _RANK.search(line, 0, 200):
        source, line = source._replace(rank=int(rank[1])), line[rank.end() :]
    return Line(source, line, is_routine)
