"""Finds a model's folder, and downloads a hub model."""

from loadbay.config import ModelSpec
from loadbay.files.huggingface.download import download_model
from loadbay.files.huggingface.hub import hub_name
from loadbay.models.llm.checks.folder import find_folder

__all__ = ["download", "find_folder"]


def download(spec: ModelSpec) -> bool:
    """False if there was nothing to download."""
    return hub_name(spec) is not None and download_model(spec)
