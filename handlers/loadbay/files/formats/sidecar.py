"""Reads the small files that go with a model: labels, a tokenizer, a sample request."""

from pathlib import Path

from loadbay.failures import Failure, Kind, LoadError


def read_sidecar(path: Path, where: str | None) -> bytes:
    """The file's bytes, or a `LoadError` that points at the config line naming it."""
    try:
        if path.is_file():
            return path.read_bytes()
        kind, problem = Kind.ARTIFACT_MISSING, "is not a file" if path.exists() else "does not exist"
    except OSError as error:
        kind = Kind.PERMISSION_DENIED if isinstance(error, PermissionError) else Kind.ARTIFACT_MISSING
        problem = f"cannot be read: {error.strerror}"
    hint = "Paths are relative to the config. In an archive, the file must be among `--extra-files`."
    raise LoadError(Failure(kind, f"{path.name} {problem}.", hint=hint, where=where))
