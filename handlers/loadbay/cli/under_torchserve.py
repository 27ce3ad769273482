"""`loadbay serve --frontend torchserve`: checks a folder, and serves it with the stock `torchserve`."""

import shutil
import tempfile
from pathlib import Path

from loadbay.checks import inspect
from loadbay.checks.findings import can_serve
from loadbay.cli.archiver import VERSION, link
from loadbay.cli.display import err, out, show_failures, show_report
from loadbay.cli.foreground import follow_loading, serve_forever, until_interrupted
from loadbay.cli.names import plain_name
from loadbay.cli.ports import Ports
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


def serve_under_torchserve(folder: Path, port: int, metrics_config: Path | None) -> None:
    with until_interrupted(), tempfile.TemporaryDirectory(prefix="loadbay-") as store:
        findings = inspect(folder, TorchServe(PROPERTIES))
        host_failures = list(check_frontend_gpus(findings.config))
        show_failures([*findings.failures, *host_failures], err)
        if errors(host_failures) or not can_serve(findings):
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
            ports = server.ports
            out.print(
                f"gRPC is on port {ports.grpc} for inference, and {ports.grpc_management} for management."
            )
            out.print(f"Serving at {server.base} until Ctrl-C.")
            serve_forever(server)
