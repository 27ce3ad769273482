"""Reads and checks folders as they would be under TorchServe."""

from loadbay import checks, config
from loadbay.files.formats.identify import discover
from loadbay.frontends.torchserve.checks import TorchServe


def read_config(folder, name=config.CONFIG_NAME, discover=discover):
    return checks.read_config(folder, name, discover, TorchServe().deployment)


def inspect(folder, config_name=None, **options):
    return checks.inspect(folder, TorchServe(), config_name, **options)
