"""Says that a file is missing, and which file was probably meant."""

from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from pathlib import Path
from time import monotonic

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.files.formats.identify import files_under
from loadbay.files.huggingface.hub import hub_name

_MOST_FILES = 5000
_MOST_COMPARED = 20


def missing(spec: ModelSpec, key: str, name: str) -> Failure:
    """The failure for the missing file `name`, which the entry's `key` names."""
    path = spec.folder / name
    message = f"{name} does not exist."
    hint = f"Add it to the archive with --extra-files, or correct `{key}`."
    inside = not Path(name).is_absolute()
    changed = spec.folder.stat().st_mtime_ns
    files = _listing(spec.folder if inside else path.parent, int(monotonic()), changed)
    if spec.document.label:
        hint = f"Add it to the repository, or correct `{key}`."
    if path.is_symlink():
        message = f"{name} is a link to {path.readlink()}, which does not exist."
    elif nearest := _nearest(path.name.lower(), files):
        message += f" Did you mean `{nearest if inside else path.parent / nearest}`?"
        if inside and nearest == path.name and not spec.document.label:
            hint = f"--extra-files drops folders. Use `loadbay pack`, which keeps them, or correct `{key}`."
    elif key == "path" and hub_name(spec):
        hint += " If it is a model on the Hugging Face hub, set `task`."
    elif key == "tokenizer" and "tokenizer.json" in files:
        hint = "--extra-files unpacks a folder at the archive's top. Use `loadbay pack`, or `tokenizer: .`."
    return Failure(Kind.ARTIFACT_MISSING, message, hint=hint, model=spec.name, where=spec.where(key))


def _nearest(name: str, files: dict[str, str]) -> str | None:
    if name in files:
        return files[name]
    # difflib is slow, so it sees only the names that have the most letters and pairs of letters in common.
    wanted = _pieces(name)
    likely = sorted(files, key=lambda other: len(wanted ^ _pieces(other)))[:_MOST_COMPARED]
    return next((files[match] for match in get_close_matches(name[:200], likely, 1, 0.7)), None)


@lru_cache(_MOST_FILES)
def _pieces(name: str) -> frozenset[str]:
    return frozenset(name[start : start + 2] for start in range(len(name)))


@lru_cache(1)
def _listing(folder: Path, *age: int) -> dict[str, str]:
    """Relative paths by lower-case name. Kept for a second, so that many missing files share one walk."""
    found: dict[str, str] = {}
    for file in islice(files_under(folder), _MOST_FILES):
        path = file.relative_to(folder)
        for entry in (path, *path.parents[:-1]):
            found.setdefault(entry.name.lower(), entry.as_posix())
    return found
