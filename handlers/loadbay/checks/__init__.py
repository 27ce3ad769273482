"""Runs every check that needs no weights. The commands and the worker share it."""

from loadbay.checks.config_entries import read_config
from loadbay.checks.findings import Findings, inspect
from loadbay.checks.models import check_model

__all__ = ["Findings", "check_model", "inspect", "read_config"]
