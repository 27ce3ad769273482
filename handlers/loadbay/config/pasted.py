"""Finds what pasting leaves in a config: a wrapper around it, and invisible or typographic characters.

They cannot be mended on reading, since TorchServe parses the same file.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

_WRAPPERS = {
    r"\s*(```|~~~)": "a Markdown code fence",
    r"(?i:yaml|copy|copy code|yamlcopy\w*)\s*$": "the caption of a web page's code block",
    r"(\$ \w|(cat|tee) .*<<|EOF\s*$)": "a shell's command or prompt",
    r"(<{7}|={7}|>{7})": "a merge conflict's marker",
    r"\{\\rtf": "rich text (RTF), from a word processor",
    r"(?i:\s*</?(!doctype|html|pre|code|div|span|p|br)\b)|&nbsp;": "HTML",
}

_BLANK = r"[\xa0\xad\u1680\u180e\u2000-\u200f\u202a-\u202f\u205f-\u2064\u2066-\u206f\u2800\u3000\u3164\ufeff]"
_QUOTE = r"[\xab\xb4\xbb\u2018-\u201f\u2032\u2033\uff02\uff07]"
_DASH = r"[\u2010-\u2015\u2022\u2212\uff0d]"
_WIDE = r"[\u3001\uff03\uff0c\uff1a\uff3b\uff3d\uff5b\uff5d]"
# Where YAML's own punctuation belongs. Inside a word or a sentence, these characters may be meant.
_MISPLACED = re.compile(
    rf"(?:^|(?<=[ :,\[{{-]))({_BLANK})|({_BLANK})(?=$|[ :,#\]}}])|(?:^ *|[:-] +|[\[{{] *)({_QUOTE})"
    rf"|^ *({_DASH}) |^ *[\w-]+({_WIDE})"
)
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)(?:"(?:[^"\\]|\\.)*"|'[^']*')|(?:^| )#.*""")
_BLOCK_SCALAR = re.compile(r"[:-] +[|>][-+\d]* *$")
_LONGEST_LINE = 300
_MOST = 5


@dataclass(frozen=True)
class Pasted:
    line: int
    what: str
    fix: str


def find_wrapper(text: str) -> Pasted | None:
    for number, bare in _lines(text):
        if what := next((what for pattern, what in _WRAPPERS.items() if re.match(pattern, bare)), None):
            return Pasted(number, what, "Remove it, so that the file is plain YAML.")
    return None


def find_characters(text: str) -> tuple[Pasted, ...]:
    """The first few such characters that stand where YAML's own spaces or punctuation belong."""
    lines = () if text.isascii() else _lines(text)
    searched = ((number, _MISPLACED.search(bare)) for number, bare in lines)
    found = (_character(number, one[one.lastindex or 0]) for number, one in searched if one)
    return tuple(islice(found, _MOST))


def _character(line: int, character: str) -> Pasted:
    name = f"U+{ord(character):04X} ({unicodedata.name(character).lower()})"
    return Pasted(line, f"the character {name}", _fix(character))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line outside a block of text: its number, and itself less quoted text and comments."""
    block_indent = None
    for number, whole in enumerate(text.split("\n"), 1):
        line = whole[:_LONGEST_LINE].rstrip("\r")
        indent = len(line) - len(line.lstrip(" "))
        if not line.strip(" ") or (block_indent is not None and indent > block_indent):
            continue
        bare = _QUOTED_OR_COMMENT.sub(lambda found: "" if found[0][0] in " #" else '""', line)
        block_indent = indent if _BLOCK_SCALAR.search(bare) else None
        yield number, bare


def _fix(character: str) -> str:
    if re.match(_BLANK, character):
        is_space = unicodedata.category(character) == "Zs"
        return "Replace it with a plain space." if is_space else "It is invisible. Type the line again."
    plain = '"' if re.match(_QUOTE, character) else "-" if re.match(_DASH, character) else None
    return (
        f"Replace it with a plain `{plain or unicodedata.normalize('NFKC', character).replace('、', ',')}`."
    )
