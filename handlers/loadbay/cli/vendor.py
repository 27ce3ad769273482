"""What `pack --vendor` adds to an archive, for a host that lacks loadbay."""

from importlib import metadata
from pathlib import Path

from loadbay.cli.requirements import REQUIREMENTS
from loadbay.cli.staging import link_files, source_files

PACKAGE = Path(__file__).parents[1]


def vendor(target: Path, requirements: str) -> None:
    """TorchServe puts an archive's folder ahead of the host's packages on each worker's path."""
    target.mkdir()
    link_files(PACKAGE, source_files(PACKAGE, [PACKAGE / "cli"]), target / PACKAGE.name)
    (target / REQUIREMENTS).write_text(requirements, encoding="utf-8")
    # For the report's `versions`, and for `requires`.
    version = metadata.version("loadbay")
    info = target / f"loadbay-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: loadbay\nVersion: {version}\n")
