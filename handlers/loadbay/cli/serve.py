"""`loadbay serve`: checks a folder, and serves it until Ctrl-C."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from loadbay.checks import Findings, inspect
from loadbay.cli.archiver import VERSION, link
from loadbay.cli.display import err, exit_on_error, out, show_failures, show_report
from loadbay.cli.foreground import follow_loading, serve_forever, until_interrupted
from loadbay.cli.names import plain_name
from loadbay.cli.ports import DEFAULT_PORT, Ports
from loadbay.cli.programs import ToolError
from loadbay.cli.server import torchserve
from loadbay.failures.failure import errors
from loadbay.failures.wording import printable
from loadbay.frontends.torchserve.checks import TorchServe
from loadbay.frontends.torchserve.gpu_checks import check_frontend_gpus, system_metrics_would_fail

# The same settings as configs/config.properties, which explains them.
PROPERTIES = {
    "default_workers_per_model": "1",
    "max_request_size": "33554432",
    "max_response_size": "33554432",
    "metrics_mode": "prometheus",
    "model_metrics_auto_detect": "true",
    "vmargs": "-XX:+UseSerialGC -Xms32m -XX:TieredStopAtLevel=1",
}


def serve(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", exists=True, file_okay=False, help="The config and the model files."),
    ],
    port: Annotated[
        int,
        typer.Option(min=0, max=65533, help="For inference. The next two are for management and metrics."),
    ] = DEFAULT_PORT,
    metrics_config: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="TorchServe's metrics.yaml, if handlers need yours."),
    ] = None,
) -> None:
    """Check a folder, then serve it with TorchServe on this host until Ctrl-C."""
    folder = folder.resolve()
    with exit_on_error(), until_interrupted(), tempfile.TemporaryDirectory(prefix="loadbay-") as store:
        findings = inspect(folder, TorchServe(PROPERTIES))
        host_failures = list(check_frontend_gpus(findings.config))
        show_failures([*findings.failures, *host_failures], err)
        if errors(host_failures) or not _can_serve(findings):
            raise ToolError("Nothing was started. Fix the errors above.")
        name = plain_name(folder.name)
        properties = dict(PROPERTIES)
        if system_metrics_would_fail():
            properties["disable_system_metrics"] = "true"
        if metrics_config:  # A copy, since config.properties cannot hold every path as it is.
            properties["metrics_config"] = str(shutil.copy(metrics_config, Path(store, "metrics.yaml")))
        with torchserve(
            link(folder, Path(store), name),
            name,
            Path("logs", name),
            ports=Ports.starting_at(port),
            properties=properties,
        ) as server:
            out.print(f"Starting TorchServe. Its log is {printable(str(server.log_file))}")
            config = findings.config
            restarts = 0 if config.settings.on_failure == "exit" else len(config.models)
            show_report(f"{name}/{VERSION}", follow_loading(server, restarts=restarts))
            out.print(f"Serving at {server.base} until Ctrl-C.")
            serve_forever(server)


def _can_serve(findings: Findings) -> bool:
    """Whether some model passed its check or may still arrive, and may serve without the others."""
    faulty = {failure.model for failure in errors(findings.failures)}
    specs = findings.config.specs
    if findings.config.settings.on_failure == "exit":
        return all(name in specs and not specs[name].required for name in faulty)
    if findings.config.settings.repository or any(spec.urls for spec in specs.values()):
        return not findings.blocking
    return None not in faulty and bool(specs.keys() - faulty)
