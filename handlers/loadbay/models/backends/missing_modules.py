"""Says why a load could not import a module, where installing it may not be the fix."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from loadbay.failures import LoadError, diagnose
from loadbay.files.formats.unimported import with_module_found

_PICKLED = (
    "The file is a pickled object, which needs the code that defined it. Install or add that code. "
    "Or save a state_dict, or export the model as TorchScript."
)


@contextmanager
def naming_missing_modules(folder: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        plain = diagnose(error)[0]
        failure = replace(plain, hint=_PICKLED) if _importer(error) == "find_class" else plain
        if (failure := with_module_found(failure, folder)) == plain:
            raise
        raise LoadError(failure) from error


def _importer(error: ModuleNotFoundError) -> str:
    """The function that asked for the module. Beside an existing handler, imports pass through ours."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name) for frame in frames
    ]
    return next((name for package, name in reversed(names) if package not in ("loadbay", "importlib")), "")
