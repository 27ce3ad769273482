import pytest

from tests.support.repositories import Repository


@pytest.fixture
def repository(archive, tmp_path):
    """The `archive` follows it."""
    repository = Repository(tmp_path / "repository")
    archive.config(f"loadbay: {{repository: {repository.folder}}}")
    return repository
