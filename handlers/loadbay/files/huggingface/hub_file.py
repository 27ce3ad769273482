"""A GGUF file in a repository of the Hugging Face hub, named `OWNER/NAME[@REVISION]/FILE.gguf`."""

from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError
from loadbay.failures.network import http_status, network_cause
from loadbay.files.formats.gguf import part_names
from loadbay.files.huggingface.download import hide_signed_urls, is_disk_full
from loadbay.files.huggingface.hub import is_hub_name, located


def is_hub_file(folder: Path, path: str) -> bool:
    repository, file = _split(path)
    is_plain = not {"", ".", ".."} & set(file.split("/"))
    return is_plain and file.lower().endswith(".gguf") and is_hub_name(folder, repository)


def cached_file(path: str) -> Path | None:
    """Its place in the hub's cache, if that has every part of it."""
    from huggingface_hub import try_to_load_from_cache

    repository, file = _split(path)
    found = {name: try_to_load_from_cache(filename=name, **located(repository)) for name in part_names(file)}
    return Path(str(found[file])) if all(isinstance(one, str) for one in found.values()) else None


def download_file(spec: ModelSpec) -> None:
    """With the other parts of its split set. Raises `LoadError`."""
    from huggingface_hub import hf_hub_download

    repository, file = _split(spec.path or "")
    hide_signed_urls()
    try:
        for name in part_names(file):
            hf_hub_download(filename=name, **located(repository))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        kind, hint = Kind.DOWNLOAD_FAILED, "Correct `path`, or set HF_TOKEN for a gated model."
        if is_disk_full(error):
            kind, hint = Kind.DISK_FULL, "Free some space, or set HF_HOME to a larger disk."
        failure = Failure(
            kind,
            f"{spec.path} is not a file in the archive, and could not be downloaded.",
            hint=hint,
            retryable=http_status(error) not in (401, 403, 404),
            where=spec.where("path"),
            cause=network_cause(error),
        )
        raise LoadError(failure) from None


def _split(path: str) -> tuple[str, str]:
    words = path.split("/")
    return "/".join(words[:2]), "/".join(words[2:])
