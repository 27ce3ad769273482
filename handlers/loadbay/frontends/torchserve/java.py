"""The Java that `torchserve` would start."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loadbay.checks.version_rules import JAVA_RULES
from loadbay.checks.versions import broken_rules
from loadbay.failures import Failure
from loadbay.host.versions import installed


def check_java() -> Iterator[Failure]:
    """Only TorchServe needs Java, so its absence is no finding, and an old one is no error."""
    versions = {"java": java_version(), "torchserve": installed("torchserve")}
    for failure in broken_rules(JAVA_RULES, versions.get):
        yield replace(failure, severity="warning", hint=f"{failure.hint} loadbay's own server needs no Java.")


def java_version() -> str | None:
    """The feature release, such as `17`, or None where there is no Java that gives one."""
    home = os.environ.get("JAVA_HOME")
    if not (java := shutil.which(f"{home}/bin/java" if home else "java")):
        return None
    # Java 8 keeps the program in jre/bin, one folder further from the `release` file.
    for folder in Path(java).resolve().parents[1:3]:
        with suppress(OSError):
            if found := re.search(rb'JAVA_VERSION="(?:1\.)?(\d+)', (folder / "release").read_bytes()):
                return found[1].decode()
    # A version manager's shim has no such file.
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run([java, "-version"], capture_output=True, timeout=10)
        if found := re.search(rb'version "(?:1\.)?(\d+)', answer.stderr):
            return found[1].decode()
    return None
