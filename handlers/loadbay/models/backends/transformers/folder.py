"""Downloads a model that an entry names on the hub."""

from loadbay.config import ModelSpec
from loadbay.files.huggingface.download import download_model
from loadbay.files.huggingface.hub import hub_name


def download(spec: ModelSpec) -> bool:
    """False if there was nothing to download."""
    return hub_name(spec) is not None and download_model(spec)
