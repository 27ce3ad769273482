import pytest

from loadbay.models.backends import registry
from tests.support import toy


@pytest.fixture
def toys(archive, monkeypatch):
    """Registers the toy backend for one test, and gives a function that writes a toy's file."""
    monkeypatch.setattr(registry, "_BACKENDS", dict(registry._BACKENDS))
    monkeypatch.setattr(toy, "closed", [])
    registry.register("toy", "tests.support.toy:Toy")

    def write(name, *factors):
        archive.write("new.tmp", toy.MAGIC + bytes(factors)).replace(archive.folder / name)

    return write
