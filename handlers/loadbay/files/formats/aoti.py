"""The index of a package compiled by AOTInductor: what it was compiled for, and the inputs that it takes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from loadbay.files.formats.torchscript import DamagedArchive
from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip
from loadbay.files.stamps import until_changed

_FOLDER = "/data/aotinductor/model/"
_MAX_SOURCE_BYTES = 256 << 20
# The package states its inputs only in the C++ of checks that it runs when asked to.
_CHECK = re.compile(r"static void check_input_\d+\(.*?\n}", re.DOTALL)
_SYMBOLS = re.compile(r"assert_size_stride\((\w+), {([^{}]+)}")
_DTYPE = re.compile(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(")
_SIZE = re.compile(r'(unmatched dim value|too small|too large) at (\d+), "\s*<< "expected\D*(\d+)')
_AXIS = re.compile(r' at (\d+), "')
_STRIDE = re.compile(r'unmatched stride value at (\d+), "\s*<< "expected: (\d+)')


@dataclass(frozen=True)
class Input:
    dtype: str
    sizes: tuple[tuple[int, int | None], ...]
    """The least and the greatest size of each dimension."""
    strides: dict[int, int]
    """Those that are fixed, by dimension."""
    symbols: tuple[str, ...]
    """The name of each size, where the package gives them. Sizes with one name must be equal."""


@dataclass(frozen=True)
class PackageIndex:
    device: str
    machine: str | None
    instructions: str
    """Such as `AVX512`."""
    bytes: int
    inputs: list[Input]


@until_changed
def read_package(path: Path) -> PackageIndex | None:
    """None for a zip that holds no compiled model. Raises `DamagedArchive` or `OverLimit`."""
    try:
        with path.open("rb") as file:
            archive = open_zip(file)
            entries = [entry for entry in archive.infolist() if _FOLDER in f"/{entry.filename}"]

            def read(ending: str) -> str:
                if not (entry := next((one for one in entries if one.filename.endswith(ending)), None)):
                    raise ValueError(f"it has no {ending}")
                if entry.file_size > _MAX_SOURCE_BYTES:
                    raise OverLimit(f"has a {ending} over the limit of {_MAX_SOURCE_BYTES >> 20} MiB")
                return archive.read(entry).decode()

            if not any(entry.filename.endswith(".so") for entry in entries):
                return None
            facts = json.loads(read("wrapper_metadata.json"))
            source = read("wrapper.cpp")
            symbols = {name: tuple(sizes.split(", ")) for name, sizes in _SYMBOLS.findall(source)}
            return PackageIndex(
                str(facts.get("AOTI_DEVICE_KEY", "cpu")),
                facts.get("AOTI_MACHINE"),
                str(facts.get("AOTI_CPU_ISA", "")),
                sum(entry.file_size for entry in entries if not entry.filename.endswith((".cpp", ".json"))),
                [_input(check, symbols) for check in _CHECK.findall(source)],
            )
    except (*ZIP_ERRORS, AttributeError) as error:
        raise DamagedArchive(str(error) or "a record ends early") from error


def _input(check: str, symbols: dict[str, tuple[str, ...]]) -> Input:
    if not (dtype := _DTYPE.search(check)):
        raise ValueError("it does not state the type of an input")
    limits = {(kind, int(axis)): int(size) for kind, axis, size in _SIZE.findall(check)}
    sizes: list[tuple[int, int | None]] = []
    for axis in range(len(set(_AXIS.findall(check)))):
        fixed, least = limits.get(("unmatched dim value", axis)), limits.get(("too small", axis), 1)
        # torch records 2 as the least of a size that is free, and its own programs then take 1 as well.
        free = (least if least > 2 else 1, limits.get(("too large", axis)))
        sizes.append(free if fixed is None else (fixed, fixed))
    strides = {int(axis): int(step) for axis, step in _STRIDE.findall(check)}
    return Input(dtype[2], tuple(sizes), strides, symbols.get(dtype[1], ()))
