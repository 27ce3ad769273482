"""Builds one of DeepSpeed's native ops, once on each host."""

import logging
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

from filelock import FileLock

from loadbay.host.private import private, using_private

log = logging.getLogger("loadbay")


def build_op(builder: Any) -> None:
    _put_ninja_on_path()
    name = "torch.utils.cpp_extension._get_build_directory"
    with using_private("deepspeed", "OpBuilder"):
        op, load = builder.NAME, builder.load
    with using_private("torch", name):
        folder = Path(private("torch", name)(op, verbose=False))
    if not any(folder.glob("*.so")):
        log.info("loadbay: compiling DeepSpeed's %s, which takes a minute or more, once on each host", op)
    with FileLock(folder / "loadbay.lock"):
        # torch's own lock outlives a build that was killed, and the next would wait on it for ever.
        (folder / "lock").unlink(missing_ok=True)
        load()


def _put_ninja_on_path() -> None:
    """Put pip's ninja first. A worker's PATH may lack it, and one ninja redoes the builds of another."""
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if shutil.which("ninja", path=scripts) not in (None, shutil.which("ninja")):
        os.environ["PATH"] = os.pathsep.join([scripts, path])
