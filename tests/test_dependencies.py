"""setup.py declares what the source imports, and the oldest pins follow its lower bounds."""

import ast
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PACKAGE_OF = {
    "PIL": "pillow",
    "google": "protobuf",
    "grpc": "grpcio",
    "opentelemetry": "opentelemetry-api",
    "ts": "torchserve",
    "yaml": "pyyaml",
}
# What an install for serving does not have.
DEVELOPMENT_EXTRAS = {"bench", "demo", "test"}


@pytest.fixture(scope="module")
def declared():
    with patch("setuptools.setup") as setup, patch("setuptools.find_packages"):
        runpy.run_path(str(ROOT / "setup.py"))
    return setup.call_args.kwargs


def imported_packages(folder):
    modules = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    outside = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"loadbay", "demo"}
    return {canonicalize_name(PACKAGE_OF.get(name, name)) for name in outside}


def declared_packages(declared, extras):
    lines = declared["install_requires"] + [
        one for name in extras for one in declared["extras_require"][name]
    ]
    return {canonicalize_name(Requirement(line).name) for line in lines}


def test_every_package_that_the_source_imports_is_declared(declared):
    extras = declared["extras_require"].keys() - DEVELOPMENT_EXTRAS
    assert {"torch"} <= imported_packages("handlers") <= declared_packages(declared, extras)


def test_every_package_that_the_demo_imports_is_in_its_extra(declared):
    assert {"openai"} <= imported_packages("demo") <= declared_packages(declared, ["demo"])


def test_the_oldest_pins_are_the_lower_bounds(declared):
    def versions(lines, operator):
        return {
            one.name: Version(bound.version)
            for one in map(Requirement, lines)
            for bound in one.specifier
            if bound.operator == operator
        }

    pins = [line for line in (ROOT / "constraints-oldest.txt").read_text().splitlines() if line[:1].isalpha()]
    assert versions(pins, "==") == versions(declared["install_requires"], ">=")
