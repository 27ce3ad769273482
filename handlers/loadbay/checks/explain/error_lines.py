"""Tells whether a line of output reads as an error, though no signature knows it."""

import re

_SURE_REACH = 30
_DOUBTFUL_REACH = 3
_SURE = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|SEVERE)\b.{0,300}\w|^[EF]\d{4} |: [EF] |\[[EF][\]:\d]"
    r"|\b(?i:error|fatal|panic|exception)(?: ?[:!]|\]|\":) *"
    r"(?![\s\d.\"']*$|[ \d.e%-]+[,;]|\s*(?i:none|null|false))"
    r"|\b(?:Error|Exception) (?:\w+ing|while|when|in|on|at|during|occurred|raised)\b"
    r"|\berror (?:while|loading)\b"
    r"|(?<!\b0 )\b(?i:failed)(?:[:!]| to | with | for |\.?$)|\b(?:Unable to|Could not|Couldn't|Cannot|Can't) "
    r"|what\(\):|panicked at|\bErrno\b|\bos error\b|command not found|: not found$|\bAborted\b|\bAbort trap"
    r"|\b(?i:exit(?:ed|s)?(?: with)?(?: \w+)? (?:status|code))\W{1,4}[1-9]|Floating point exception|❌"
)
_DOUBTFUL = re.compile(
    r"\b(?:[Ii]nvalid|[Uu]nexpected|[Uu]nsupported|[Uu]nrecogni[sz]ed|[Uu]nknown \w+"
    r"|[Mm]issing|mismatch|corrupt\w*"
    r"|not (?:be )?(?:found|exist|supported|installed|match|permitted)|has no attribute"
    r"|must be|denied|refused"
    r"|timed out|[Oo]ut of memory|[Nn]ot enough|cannot|can't|could not|couldn't|unable to|[Nn]o such|failed"
    r"|is required|incompatible|bad \w+|wrong|[Nn]o .{1,80} (?:exists|found)|[Ee]xpected .{1,80} (?:but|got)"
    r"|not an?|does(?: not|n't)|[Pp]roblem|Too many|\w+(?:Error|Exception)(?=: |\())\b(?![_=]| keys)"
)
_ADVICE = re.compile(r"(?i)\b(?:you may|might|consider|recommend\w*|deprecated|will)\b")  # a warning's words
_SURVIVED = re.compile(
    r"^.{0,80}\b(?:INFO|DEBUG|TRACE)\b|^I\d{4} |: I |\b0 (?:failed|errors)"
    r"|(?i:\b(?:instead|continuing|retrying|will (?:use|retry|be)|fall ?back|defaulting|disabled|optional)\b"
    r"|[,.;] (?:so )?using )"
)


def error_reach(line: str) -> int:
    """How near the end of a log, in lines, this error must be to count. 0 if the line is no error."""
    start = line[:600]
    if _SURE.search(start):
        reach = _SURE_REACH
    elif _DOUBTFUL.search(start) and not _ADVICE.search(start):
        reach = _DOUBTFUL_REACH
    else:
        return 0
    if start.startswith("loadbay: ") or (_SURVIVED.search(start) and "ERROR" not in start):
        return 0
    return reach
