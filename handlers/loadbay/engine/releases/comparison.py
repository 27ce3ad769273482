"""A sequential test of whether one member of a split has clearly more server errors than the others.

Answers are compared in short blocks, so that an outage which hits every member counts against none. Given a
block's number of errors, equal members share them as in Fisher's exact test. The evidence is the log
likelihood ratio of a worse member to an equal one. It is summed over the blocks and kept from falling below
zero (a CUSUM), so that a long good record does not hide a new fault.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_ODDS_RATIOS = (4.0, 100.0)
"""How much worse a member is supposed to be: one that fails now and then, and one that is broken."""
_ENOUGH_EVIDENCE = math.log(1e9)
_OTHERS_PER_BLOCK = 16
_ERRORS_IN_A_ROW = 3
# Real errors come in bursts, which the test takes for more evidence than they are. So it fades.
_FADE_PER_SUCCESS = 0.005


@dataclass
class Count:
    requests: int = 0
    errors: int = 0

    def add(self, failed: bool) -> None:
        self.requests += 1
        if failed:
            self.errors += 1


class _Member:
    def __init__(self) -> None:
        self.own, self.others = Count(), Count()
        self.evidence = [0.0] * len(_ODDS_RATIOS)
        self.errors_in_a_row = self.to_divert = self.failed_diversions = 0

    def evidence_now(self) -> list[float]:
        fade = _FADE_PER_SUCCESS * (self.own.requests - self.own.errors)
        return [
            max(0.0, before + _log_ratio(self.own, self.others, odds) - fade)
            for before, odds in zip(self.evidence, _ODDS_RATIOS, strict=True)
        ]

    def close_full_block(self) -> None:
        if self.own.requests and self.others.requests >= _OTHERS_PER_BLOCK:
            self.evidence, self.own, self.others = self.evidence_now(), Count(), Count()
            self.to_divert = 0  # The others' own traffic has filled the block.


class Comparison:
    """The members of one split that are not withdrawn. Its caller holds a lock."""

    def __init__(self, members: Iterable[str]) -> None:
        self._members = {name: _Member() for name in members}

    def diverts(self, name: str) -> bool:
        """Whether a request that has drawn this member should go to another.

        A member with nearly all of the traffic could otherwise fail for long, with nothing to compare it to.
        """
        member = self._members.get(name)
        if not (member and member.to_divert):
            return False
        member.to_divert -= 1
        return True

    def add(self, name: str, failed: bool, diverted_from: str | None = None) -> str | None:
        """Count one answer. Gives a member that is now clearly worse, if there is one."""
        if name not in self._members:
            return None
        worse = None
        for other, member in self._members.items():
            if diverted_from not in (None, other):
                continue  # It came at a bad time by design, so it says nothing of the member that took it.
            if other == name:
                member.own.add(failed)
                member.errors_in_a_row = member.errors_in_a_row + 1 if failed else 0
                if member.errors_in_a_row == _ERRORS_IN_A_ROW:
                    member.errors_in_a_row = 0
                    member.to_divert = max(0, _OTHERS_PER_BLOCK - member.others.requests)
            else:
                member.others.add(failed)
                if diverted_from:
                    member.failed_diversions = member.failed_diversions + 1 if failed else 0
                    if member.failed_diversions >= _ERRORS_IN_A_ROW:  # The others are no better.
                        member.to_divert = 0
            if member.own.errors and max(member.evidence_now()) >= _ENOUGH_EVIDENCE:
                worse = other
            member.close_full_block()
        return worse


def _log_ratio(own: Count, others: Count, odds: float) -> float:
    """Of Fisher's noncentral hypergeometric distribution to the central one, at the member's errors."""
    errors = own.errors + others.errors
    if not errors:
        return 0.0
    terms = [
        _log_choose(own.requests, mine)
        + _log_choose(others.requests, errors - mine)
        + (mine - own.errors) * math.log(odds)
        for mine in range(max(0, errors - others.requests), min(errors, own.requests) + 1)
    ]
    largest = max(terms)
    total = largest + math.log(sum(math.exp(term - largest) for term in terms))
    return _log_choose(own.requests + others.requests, errors) - total


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
