"""One error in a log, with or without a traceback, and its diagnosis."""

import re
from dataclasses import dataclass, field, replace

from loadbay.checks.explain.line_prefixes import Source
from loadbay.checks.explain.occurrence import Evidence, Occurrence
from loadbay.failures.chain import ChainedError, diagnose_chain
from loadbay.failures.failure import Failure, Kind
from loadbay.failures.matching import Match, rule_match
from loadbay.failures.signatures import GENERAL_RULES, Priority, guesses

_MAX_LINES = 20
_MAX_CHAIN_LENGTH = 20
_EXCEPTION_REACH = 1000
_ENDS_IN = "The log ends in an error that no signature names."
_CUT = "A traceback is cut off before its error, which is on its last line."
_SHUTDOWN = re.compile(r"[\w.]*(?:KeyboardInterrupt|CancelledError|InterruptedException|SystemExit(?:: 0)?$)")
_FUNCTION = re.compile(
    r"(?:line \d+,|\.py(?::\d+)?,?|ipython-input\S{1,40}|In ?\[\d+\],) in (?:\w+\.)?<?(\w+)"
)
_ACTIVITIES = {
    "load": re.compile(
        r"initialize|load_model|from_pretrained|init_inference|load_state_dict|load_weights|load_checkpoint"
        r"|load_pretrained\w*|model_fn|validate_and_initialize|_?load_\w*model\w*|_legacy_load"
        r"|_create_inference_session|from_single_file"
    ),
    "request": re.compile("predict|handle|preprocess|inference|postprocess"),
    "reading": re.compile(r"_?load(?:_\w+)?"),  # a request reads files too
    "metrics": re.compile("collect_all"),  # TorchServe's collector, whose failure stops no model
    "cleanup": re.compile("__del__|_exitfunc"),
    "script": re.compile("module"),  # its error ends the program, whatever else it was doing
    "server": re.compile("run_asgi|wsgi_app|handle_request|emit"),  # which catches the error, and goes on
}


@dataclass
class Message:
    lines: list[str]
    match: Match | None
    evidence: Evidence
    handled: bool = False
    frame: str = ""

    @property
    def is_full(self) -> bool:
        return len(self.lines) >= _MAX_LINES

    def chained(self) -> ChainedError:
        # The log does not say where a message ends, so only its start can tell one cause from another.
        start = " ".join(self.lines[: 2 if self.lines[0].endswith(":") else 1])
        if self.match and (len(start) > 500 or self.evidence is Evidence.PRINTED):
            start = self.match.found.string[self.match.found.start() :]
        return ChainedError("\n".join(self.lines), start[:500], self.handled, self.frame)


@dataclass
class LoggedError:
    """`messages` are a chain of exceptions, oldest first. `activities` are what its frames were doing."""

    line: int
    model: str | None = None
    activities: set[str] = field(default_factory=set)
    messages: list[Message] = field(default_factory=list)
    is_cut: bool = False
    reach: int = 0  # set where only the log's end can show that this is a failure
    frame: list[str] = field(default_factory=list)  # the latest: its place, and its first line of source

    def add_frame(self, text: str) -> None:
        if function := _FUNCTION.search(text, 0, 1000):
            self.frame = [text[:1000]]
            if "metric_collector.py" in text:
                self.activities.add("metrics")
            self.activities.update(
                activity for activity, names in _ACTIVITIES.items() if names.fullmatch(function[1])
            )
        elif len(self.frame) == 1:
            self.frame.append(text[:150])

    def add(self, message: Message) -> None:
        message.frame = " ".join(self.frame)
        self.messages[_MAX_CHAIN_LENGTH - 1 :] = [message]

    def add_cause(self, message: Message) -> None:
        if len(self.messages) < _MAX_CHAIN_LENGTH:
            self.messages.insert(0, message)

    def cut_short(self, line: int, reach: int) -> None:
        """End a traceback that the log does not finish."""
        place = " ".join(" ".join(self.frame).split()) or "Traceback (most recent call last)"
        self.line, self.reach, self.is_cut = line, reach, True
        self.messages.append(Message([place], None, Evidence.PRINTED))

    @property
    def is_outside_load(self) -> bool:
        """Whether it came from a request or TorchServe's metrics, or was logged as a warning."""
        is_request = "request" in self.activities and self.activities.isdisjoint(("load", "script"))
        return is_request or not self.activities.isdisjoint(("answer", "metrics", "warning", "cleanup"))

    def occurrence(self, source: Source, output: str) -> Occurrence | None:
        if self.is_outside_load or not self.messages:
            return None
        model = self.model or source.model or source.archive
        evidence = self.messages[-1].evidence
        if self.is_cut:
            place = self.messages[0].lines[0]
            cut = Failure(Kind.UNKNOWN, _CUT, stage="load", model=model, rank=source.rank, cause=place)
            return Occurrence(cut, evidence, source.archive, self.line, reach=self.reach)
        chain = [message.chained() for message in reversed(self.messages)]
        failure, match = diagnose_chain(chain, output if evidence is Evidence.RAISED else "")
        reach = 0
        if self._is_doubtful(match):
            if "server" in self.activities or _SHUTDOWN.match(chain[0].summary):
                return None
            reach = self.reach or _EXCEPTION_REACH
        if not match:
            failure = _unrecognised(chain, is_from_load=not reach)
        failure = replace(failure, model=model, rank=source.rank)
        signature = match.signature if match else None
        return Occurrence(failure, evidence, source.archive, self.line, signature, reach)

    def _is_doubtful(self, match: Match | None) -> bool:
        """Whether neither its frames nor its text show that a load failed."""
        if "load" in self.activities:
            return False
        if "request" in self.activities:
            return True
        if match is None or match.signature in GENERAL_RULES:
            return "reading" not in self.activities
        return self.reach > 0 and match.priority is Priority.GENERAL


def _unrecognised(chain: list[ChainedError], *, is_from_load: bool) -> Failure:
    """A guess at the kind, or else `unknown` with the root cause. `chain` starts with the last exception."""
    stated = next((index for index, error in enumerate(chain) if error.handled), len(chain))
    for error in reversed(chain[:stated] or chain[:1]):
        if guess := _guess(error):
            return guess.failure(error.summary, error.text, error.frame)
    root = chain[max(stated - 1, 0)]
    message = f"The load raised {chain[0].summary}" if is_from_load else _ENDS_IN
    notes = [f"It was raised at {' '.join(root.frame.split())}"] if root.frame else []
    if stated < len(chain):
        notes.insert(0, f"It arose while this was being handled: {chain[-1].summary}.")
    return Failure(Kind.UNKNOWN, message, stage="load", hint=" ".join(notes) or None, cause=root.summary)


def _guess(error: ChainedError) -> Match | None:
    if re.search(guesses.OF_A_CALL, error.summary):
        return None
    place = f"{error.frame[-400:]} raised {error.summary}"
    return rule_match(guesses.BY_WORDING, error.summary) or rule_match(guesses.BY_PLACE, place)
