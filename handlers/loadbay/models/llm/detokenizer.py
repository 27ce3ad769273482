"""Turns tokens into text as they arrive. The text has whole characters, and no part of a stop string.

tokenizers' `DecodeStream` would save 8 microseconds a token. But it cannot give up what it holds back when an
answer ends inside a character, and with byte fallback it raises on bytes that spell no character.
"""

from collections.abc import Callable, Sequence

# A token's text can depend on those before it, as with SentencePiece's leading space.
_CONTEXT_TOKENS = 5
_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stop: Sequence[str],
        *,
        keeps_stop: bool = False,
    ) -> None:
        self.text = ""
        """The text that no later token can change."""
        self.stopped = False
        self._decode, self._stop, self._keeps_stop = decode, stop, keeps_stop
        # The context must start on a whole character, or byte fallback garbles the bytes that follow.
        tails = [list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4)]
        self._context = min(tails, key=lambda tail: decode(tail).count(_INCOMPLETE))
        self._undecoded: list[int] = []
        self._held = ""

    def add(self, token: int) -> None:
        self._undecoded.append(token)
        piece = self._new_text()
        if piece and not piece.endswith(_INCOMPLETE):
            self._context, self._undecoded = self._undecoded, []
            self.write(piece)

    def close(self) -> None:
        """Add the text that was held back, now that no token can turn it into a stop string."""
        if not self.stopped:
            self.write(self._new_text())
            self.text += self._held

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]

    def write(self, piece: str) -> None:
        tail = self._held + piece
        if found := [(tail.find(stop) + len(stop), tail.find(stop)) for stop in self._stop if stop in tail]:
            end, start = min(found)
            self.text += tail[: end if self._keeps_stop else start]
            self._held, self.stopped = "", True
            return
        stop_starts = (
            at for at in range(len(tail)) if any(stop.startswith(tail[at:]) for stop in self._stop)
        )
        certain = next(stop_starts, len(tail))
        self.text, self._held = self.text + tail[:certain], tail[certain:]
