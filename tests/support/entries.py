"""Configs from one-line entries, and packages that are really on the path."""

from loadbay.files.formats.identify import discover
from tests.support.configs import read_config


def config_of(archive, head="", **models):
    entries = "".join(f"  {name}: {{{entry}}}\n" for name, entry in models.items())
    archive.config(f"{head}\nmodels:\n{entries}")
    config = read_config(archive.folder, "model-config.yaml", discover)
    assert list(config.specs) == list(models), config.failures
    return config


def install(monkeypatch, folder, versions):
    for name, version in versions.items():
        info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)
