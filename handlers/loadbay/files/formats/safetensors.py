"""The header of a safetensors file: its length, and the tensors that it lists."""

from collections.abc import Mapping
from pathlib import Path

from loadbay.files.stamps import until_changed

Header = Mapping[str, tuple[tuple[int, ...], str]]
"""Each tensor's shape and type, by its name."""


def header_end(first_bytes: bytes) -> int:
    """The offset at which the tensors' bytes start."""
    return 8 + int.from_bytes(first_bytes[:8], "little")


@until_changed
def read_header(path: Path) -> Header | None:
    """None if the file is truncated or damaged."""
    from safetensors import SafetensorError, safe_open

    try:
        # For torch it would also map the file writably, which the kernel refuses for one larger than memory.
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
            return {key: (tuple(one.get_shape()), one.get_dtype()) for key, one in slices.items()}
    except SafetensorError:
        return None
