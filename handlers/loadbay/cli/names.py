"""Names for archives and models, made from file names."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count


def plain_name(text: str) -> str:
    """The nearest name that the archiver, TorchServe and a URL all accept."""
    return re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text).strip("_.-") or "model"


def unique_names(texts: Iterable[str]) -> Iterator[str]:
    """A plain name for each, with a number added to one that is taken."""
    taken = {"v1"}
    for stem in map(plain_name, texts):
        name = next(one for one in chain([stem], (f"{stem}-{n}" for n in count(2))) if one not in taken)
        taken.add(name)
        yield name
