"""Looks for remote files that a model may have or lack, such as the settings beside its weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from loadbay.config.urls import url_under
from loadbay.files.downloads.remote_file import NoFileError, NotFoundError, RemoteFile, files_at
from loadbay.files.huggingface.download import module_paths

_NO_SUCH_FILE = "loadbay-no-such-file"
# Each is asked for by name, since a server may list no folders. The others come only with the first.
_TEXT_SETTINGS = {
    "config.json": (),
    "tokenizer_config.json": ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    "modules.json": ("config_sentence_transformers.json", "sentence_bert_config.json"),
}
_IMAGE_SETTINGS = {"config.json": (), "preprocessor_config.json": (), "processor_config.json": ()}
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def settings_in(url: str, copy: Path, *, of_images: bool) -> list[RemoteFile]:
    """The settings in the folder at `url`. Its modules are known once `copy` has its modules.json."""
    files = []
    for first, others in (_IMAGE_SETTINGS if of_images else _TEXT_SETTINGS).items():
        if not (found := file_if_there(url_under(url, first), first)):
            continue
        modules = module_paths(copy) if first == "modules.json" else ()
        inside = (path for path in modules if not path.startswith((".", "/")))
        names = [*others, *(f"{path}/{name}" for path in inside for name in _MODULE_FILES)]
        files += found + [file for name in names for file in file_if_there(url_under(url, name), name)]
    return files


def file_if_there(url: str, name: str) -> list[RemoteFile]:
    """A bucket without ListBucket refuses what it does not have, and some sites answer with a page.

    Such an answer means "absent" only if the server gives the same for a file that cannot be there.
    """
    try:
        return files_at(url, name)
    except NotFoundError:
        return []
    except NoFileError as error:
        if type(error) is answer_for(url_under(url, f"../{_NO_SUCH_FILE}"), partial(files_at, name=name)):
            return []
        raise


def answer_for(url: str, ask: Callable[[str], object]) -> type[NoFileError] | None:
    """The type of error that asking for the URL raises, or None if the server has it."""
    try:
        ask(url)
    except NoFileError as error:
        return type(error)
    return None
