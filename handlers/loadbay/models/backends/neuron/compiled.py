"""Recognises a file compiled for Neuron by its code alone, since its pickles can be as large as the model."""

import re
from dataclasses import dataclass
from pathlib import Path

from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip
from loadbay.files.stamps import until_changed
from loadbay.models.backends.operators import foreign_operators

INF1, NEURONX = "torch_neuron", "torch_neuronx"

_MOST_CODE_BYTES = 256 << 20
# torch-neuronx keeps separated weights, and states, in ParameterDicts that are otherwise empty.
_FILLED_DICT = re.compile(rb'class ParameterDict\(Module\):\s+__parameters__ = \["')


@dataclass(frozen=True)
class Compiled:
    package: str | None
    """The package that traced it, where its classes' names tell."""
    operators: dict[str, str]
    separates_weights: bool
    """It was traced with `inline_weights_to_neff=False`, so a load leaves its weights on the host."""


def compiled_for_neuron(path: Path | None) -> Compiled | None:
    """What a Neuron file holds. None for any other file, or an unreadable one, which the check reports."""
    try:
        return _read(path) if path and path.is_file() else None
    except (*ZIP_ERRORS, OverLimit):
        return None


@until_changed
def _read(path: Path) -> Compiled | None:
    with path.open("rb") as file:
        archive = open_zip(file)
        files = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        code = {name: one for name, one in files.items() if name.startswith("code/") and name.endswith(".py")}
        if sum(entry.file_size for entry in code.values()) > _MOST_CODE_BYTES:
            return None
        sources = [archive.open(entry).read(entry.file_size + 1) for entry in code.values()]
    if not any(b".neuron." in source for source in sources):
        return None
    operators = foreign_operators(sources)
    if not operators.pop("neuron", None):
        return None
    modules = {name.removeprefix("code/__torch__/").removesuffix(".py").partition("/")[0] for name in code}
    package = next((package for package in (NEURONX, INF1) if package in modules), None)
    return Compiled(package, operators, package == NEURONX and any(map(_FILLED_DICT.search, sources)))
