"""`loadbay check`: every problem of a folder, config, archive or deployment, and its memory plan."""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer

from loadbay.checks.offline import LoadCheck, examine
from loadbay.cli.deployment_check import deployment_facts, examine_deployment, show_deployment
from loadbay.cli.display import exit_on_error, out, show_failures
from loadbay.cli.existing_deployment import (
    Models,
    ModelStore,
    is_properties,
    read_deployment,
    refuse_stray_flags,
)
from loadbay.cli.json_schema import json_schema
from loadbay.cli.plan_table import show_plan
from loadbay.cli.serve import Frontend
from loadbay.failures import counted, errors
from loadbay.frontends.server.checks import OwnServer
from loadbay.frontends.torchserve.checks import TorchServe


def _print_schema(wanted: bool) -> None:
    if wanted:
        print(json.dumps(json_schema(), indent=2))
        raise typer.Exit


def check(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            exists=True,
            readable=False,
            help="A folder, config, archive or config.properties.",
        ),
    ],
    load: Annotated[
        bool, typer.Option("--load", help="Also verify CRCs, and load each model in a child process.")
    ] = False,
    frontend: Annotated[
        Frontend, typer.Option(case_sensitive=False, help="The server whose workers and memory to plan for.")
    ] = Frontend.TORCHSERVE,
    model_store: ModelStore = None,
    models: Models = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    schema: Annotated[
        bool,
        typer.Option(
            "--schema", callback=_print_schema, is_eager=True, help="Print the config's JSON Schema."
        ),
    ] = False,
) -> None:
    """Report every problem that can be found without serving, and the memory plan."""
    gc.freeze()  # Otherwise each collection, and the exit, would scan every imported object.
    server = TorchServe() if frontend is Frontend.TORCHSERVE else OwnServer()
    load_check: LoadCheck | None = None
    if load:
        from loadbay.cli.load_check import load_each  # most checks never need it

        load_check = load_each
    with exit_on_error():
        deployment = read_deployment(path, model_store, models) if is_properties(path) else None
        if deployment:
            result = examine_deployment(deployment, load_check)
        else:
            refuse_stray_flags(model_store, models)
            result = examine(path, server, load_check)
    if as_json:
        print(json.dumps(result.to_dict() | (deployment_facts(deployment) if deployment else {}), indent=2))
    else:
        show_failures(result.failures)
        if deployment:
            show_deployment(deployment)
        if result.plan.to_dict()["models"]:
            show_plan(result.plan)
        count = len(errors(result.failures))
        out.print(f"{counted(count, 'error')}, {counted(len(result.failures) - count, 'warning')}.")
    raise typer.Exit(0 if result.ok else 1)
