"""Reads one stream of log lines, and groups them into errors."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from loadbay.checks.explain.error_lines import error_reach
from loadbay.checks.explain.line_prefixes import Source
from loadbay.checks.explain.logged_error import LoggedError, Message
from loadbay.checks.explain.occurrence import Evidence, Occurrence
from loadbay.failures.failure import Failure
from loadbay.failures.matching import Match, best_match, is_harmless, is_warning
from loadbay.failures.signatures import Priority

_OUTPUT_LINES = 500
_QUOTED_REACH = 100
_CUT_REACH = 1000
_HEADER = "Traceback (most recent call last)"
_CHAIN_SEPARATOR = re.compile(
    r"(During handling of the above exception)|The above exception was the direct cause"
)
_EXCEPTION = re.compile(r"(?:^|[\]|:)\d-] )\s{0,8}((?:\w{1,60}\.){0,9}\w{0,60}(?:Error|Exception))(?::|$)")
# Behind a prefix of any form, or in a sentence.
_QUOTED_EXCEPTION = re.compile(
    r"(?<![\w.])((?:\w{1,60}\.){0,9}[A-Z]\w{0,60}(?:Error|Exception))(?:: |\(['\"])"
)
_FRAME = re.compile(r'File "[^"]{1,500}", line \d+, in ')
_ANY_EXCEPTION = re.compile(r"([A-Za-z_][\w.]{0,200})(?:: |$)")
_LOADBAY = re.compile(r"loadbay: (?:failure (\{.*)|(\S+) failed (at its|on a request))")
_JAVA_FRAME = re.compile(r"(?:^|\s)(at [\w.$/<>]+)\(")


class TracebackReader:
    def __init__(self, source: Source) -> None:
        self.last_line = 0
        self._source = source
        self._error: LoggedError | None = None
        self._preamble: LoggedError | None = None  # logging.exception writes a line before its traceback
        self._margin: int | None = None  # while in a traceback's frames: the width of any unknown prefix
        self._expects_traceback = False
        self._output: deque[str] = deque(maxlen=10)  # may explain a symptom that follows
        self._output_expires = 0
        self._printed: LoggedError | None = None  # a line that reads as an error, until the next is seen
        self._announcement: LoggedError | None = None  # such a line before a traceback, in case that is cut
        self._frames: LoggedError | None = None  # of a traceback whose start is cut off
        self._own_line = -1  # loadbay's last line; a traceback right after it is of a survived error
        self._warning_ends = 0  # a warning that ends in a colon has its text on the next line

    @property
    def in_traceback(self) -> bool:
        return self._margin is not None or self._expects_traceback

    @property
    def is_idle(self) -> bool:
        last = self._message()
        return not (self.in_traceback or self._output or self._printed) and (last is None or last.is_full)

    def read(self, text: str, number: int, *, is_routine: bool) -> Iterator[Occurrence]:
        self.last_line = number
        if _HEADER not in text:
            yield from self._end_printed(text)
        if number > self._output_expires:
            self._output.clear()
        if own := _LOADBAY.search(text):
            yield from self.close()
            if own[1]:
                yield from self._report(own[1])
            else:
                self._error = LoggedError(number, own[2], {"load" if own[3] == "at its" else "answer"})
                self._expects_traceback = True
        elif _HEADER in text:
            yield from self._start_traceback(text)
        elif self._error and self._margin is not None:
            self._read_frame(self._error, text, text[self._margin :])
        elif self._error and self._error.messages and (separator := _CHAIN_SEPARATOR.search(text)):
            self._error.messages[-1].handled = bool(separator[1])
            self._expects_traceback = True
        elif frame := _JAVA_FRAME.search(text, 0, 400):
            self._read_java_frame(frame[1])
        elif _FRAME.search(text, 0, 1000):
            self._frames = self._frames or LoggedError(number)
            self._frames.line = number
            self._frames.add_frame(text)
        elif is_harmless(text):
            self._warning_ends = number + 1 if is_warning(text) and text.endswith(":") else 0
        elif number != self._warning_ends:
            yield from self._read_message(text.strip(), is_routine=is_routine)
        if text.startswith("loadbay: ") and not own:
            self._own_line = number

    def close(self) -> Iterator[Occurrence]:
        yield from self._end_printed("")
        if self._error and self._margin is not None and not self._error.messages:
            self._error.cut_short(self.last_line, _CUT_REACH)
            if self._announcement and not self._preamble:
                self._preamble = self._announcement
                self._preamble.reach = _CUT_REACH
        if self._error and not self._error.is_outside_load:
            for error in filter(None, [self._preamble, self._error]):
                if occurrence := error.occurrence(self._source, "\n".join(self._output)):
                    yield occurrence
        self._error = self._preamble = self._announcement = self._margin = None
        self._expects_traceback = False

    def _end_printed(self, following: str) -> Iterator[Occurrence]:
        """Yield the pending printed error. If its line ends in a colon, the following line is part of it."""
        printed, self._printed = self._printed, None
        if printed:
            if printed.messages[0].lines[0].endswith(":"):
                printed.messages[0].lines.append(following.strip())
            if occurrence := printed.occurrence(self._source, ""):
                yield occurrence

    def _report(self, text: str) -> Iterator[Occurrence]:
        with suppress(ValueError, TypeError, AttributeError, RecursionError):  # cut short, or not ours
            failure = Failure.from_dict(json.loads(text))
            # A model that was isolated for a fault still serves, so its fault is only a warning.
            is_fault = failure.severity == "error" or failure.stage == "inference"
            if is_fault and isinstance(failure.details, dict):
                yield Occurrence(failure, Evidence.REPORTED, self._source.archive, self.last_line)

    def _start_traceback(self, header: str) -> Iterator[Occurrence]:
        prefix = header[: header.index(_HEADER)]
        printed, self._printed = self._printed, None
        if not self._expects_traceback:
            last = self._message()
            if last and last.evidence is Evidence.PRINTED and len(last.lines) == 1:
                self._preamble = self._error
            else:
                yield from self.close()
            self._error = LoggedError(self.last_line, activities={"warning"} if is_warning(prefix) else set())
            self._announcement = printed
            if self._own_line == self.last_line - 1:
                self._error.activities.add("server")
        self._margin, self._expects_traceback = len(prefix) if header.endswith("):") else 0, False

    def _read_java_frame(self, frame: str) -> None:
        """TorchServe's own frames say what it was reading, where an exception's text does not."""
        if self._error and frame.startswith(("at org.pytorch.serve.http", "at io.netty", "at io.grpc")):
            self._error.activities.add("server")
        if frame.startswith("at org.pytorch.serve.") and (last := self._message()) and not last.is_full:
            last.lines.append(frame)

    def _read_frame(self, error: LoggedError, text: str, body: str) -> None:
        if text.lstrip().startswith('File "'):  # then only the header had a prefix
            self._margin = min(len(text) - len(body), max(text.index("F") - 2, 0))
            body = text[self._margin :]
        error.add_frame(body)
        if body[:1].isspace() and _QUOTED_EXCEPTION.match(body.lstrip()) and ": " in body:
            body = body.lstrip()
        if body[:1].isspace() or (is_harmless(body) and not _QUOTED_EXCEPTION.match(body)):
            return
        if name := _ANY_EXCEPTION.match(body) or _EXCEPTION.search(text, 0, 400):
            body = name.string[name.start(1) :]
        if (match := best_match(body)) or name:
            error.add(Message([body], match, Evidence.RAISED))
            self._margin = None

    def _read_message(self, text: str, *, is_routine: bool) -> Iterator[Occurrence]:
        name, reach = self._exception_in(text, is_routine=is_routine)
        is_cause = text.startswith("Caused by: ")  # Java prints a chain from its last exception
        text = text[name.start(1) :] if name else text
        match, last = best_match(text), self._message()
        is_known = match is not None and match.priority is not Priority.GENERAL
        frames = self._take_frames(text, is_exception=bool(name))
        if not (name or is_known or is_routine):
            self._note_printed(text)
        if name and self._error and last and "TorchScript interpreter" in last.lines[0]:
            self._error.add(Message([text], match, Evidence.RAISED))  # the error that the interpreter met
        elif name and self._error and last and is_cause and not match:
            self._error.add_cause(Message([text], None, Evidence.RAISED))
        elif last and not last.is_full and not name and not _is_new_error(last.match, match):
            last.lines.append(text)
        elif name or is_known:
            yield from self.close()
            self._error = frames or LoggedError(self.last_line, reach=reach)
            self._error.add(Message([text], match, Evidence.RAISED if name else Evidence.PRINTED))
        if match and not name and match.priority is not Priority.SYMPTOM:
            self._output.append(text)
            self._output_expires = self.last_line + _OUTPUT_LINES

    def _exception_in(self, text: str, *, is_routine: bool) -> tuple[re.Match[str] | None, int]:
        """The exception that the line names, and its reach if the line may only be quoting it."""
        if "Error" not in text and "Exception" not in text:
            return None, 0
        if text.startswith("loadbay: "):
            return None, 0
        if name := _EXCEPTION.search(text, 0, 400):
            return name, 0
        last = self._message()
        if is_routine or (last and last.match and not last.is_full) or not error_reach(text):
            return None, 0
        return _QUOTED_EXCEPTION.search(text, 0, 400), _QUOTED_REACH

    def _take_frames(self, text: str, *, is_exception: bool) -> LoggedError | None:
        """The frames just before an exception, if they had no header."""
        frames = self._frames
        if frames and self.last_line - frames.line > 8:
            frames = self._frames = None
        if frames and not is_exception:
            frames.add_frame(text)
            return None
        self._frames = None
        return frames

    def _note_printed(self, text: str) -> None:
        last = self._message()
        continues_request = self._error and self._error.is_outside_load and last and len(last.lines) < 5
        if continues_request or self._frames:
            return
        if reach := error_reach(text):
            self._printed = LoggedError(self.last_line, reach=reach)
            self._printed.add(Message([text[:2000]], None, Evidence.PRINTED))

    def _message(self) -> Message | None:
        return self._error.messages[-1] if self._error and self._error.messages else None


def _is_new_error(first: Match | None, line: Match | None) -> bool:
    """Whether a line starts a new error, instead of continuing the message before it."""
    if line is None or line.priority is Priority.GENERAL:
        return False
    if first is None or first.priority is Priority.SYMPTOM:
        return first is None and line.priority is Priority.SYMPTOM
    return line.priority is Priority.SYMPTOM or line.signature.kind is not first.signature.kind
