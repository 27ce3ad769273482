"""Finds a module that lies in a model's folder, but not where Python looks for it."""

import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from loadbay.failures import Failure, Kind
from loadbay.files.formats.identify import files_under
from loadbay.files.formats.zips import ZIP_ERRORS, OverLimit, open_zip

_MOST_NAMES = 5000
_MOST_TAR_BYTES = 64 << 20


def with_module_found(failure: Failure, folder: Path) -> Failure:
    """Reword a missing module's failure to name the zip or subfolder that holds it, if there is one."""
    if failure.kind is not Kind.DEPENDENCY_MISSING or not (module := failure.details.get("module")):
        return failure
    top = str(module).partition(".")[0]
    if os.path.lexists(folder / top) or os.path.lexists(folder / f"{top}.py"):
        return failure
    source = re.compile(rf"(?:^|/){re.escape(top)}(?:/\w+)?\.py$")
    for path in islice(files_under(folder), _MOST_NAMES):
        name = path.relative_to(folder).as_posix()
        if found := source.search(name):
            holder, fix = f"{name[: found.start()]}/", "Move"
        elif any(source.search(member) for member in _members(path)):
            holder, fix = name, "Unpack"
        else:
            continue
        return replace(
            failure,
            message=f"The module `{top}` is not installed. It is in {holder}, where Python does not look.",
            hint=f"{fix} it so that `{top}` lies at the archive's top, or add its place to `sys.path` first.",
            details={**failure.details, "found_in": holder},
        )
    return failure


def _members(path: Path) -> Iterator[str]:
    name = path.name.lower()
    with suppress(OSError, OverLimit, tarfile.TarError, *ZIP_ERRORS):
        if name.endswith((".zip", ".whl", ".egg")) and path.is_file():
            with path.open("rb") as file:
                yield from open_zip(file).namelist()
        elif name.endswith((".tar", ".tar.gz", ".tgz")) and path.is_file():
            with tarfile.open(path) as archive:
                for member in islice(archive, _MOST_NAMES):
                    yield member.name
                    if member.offset_data + member.size > _MOST_TAR_BYTES:  # Skipping it means inflating it.
                        return
