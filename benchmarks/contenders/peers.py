"""The other servers. LitServe and MLServer take JSON, so a picture reaches them in base64."""

import json
import os
import shutil
import socket
import sysconfig
from base64 import b64encode
from pathlib import Path

from benchmarks.contenders.contender import Contender
from benchmarks.environments import ROOT, environment
from benchmarks.traffic import post
from loadbay.cli.ports import LOOPBACK


class LitServe(Contender):
    def prepare(self, home):
        settings = self.settings
        config = {
            "models": {model.name: self.plain_options(model) for model in self.models},
            "api": {"max_batch_size": settings.batch, "batch_timeout": settings.delay / 1000},
            "server": {"workers_per_device": settings.workers, "fast_queue": settings.fast_queue},
            # The default is an HTTP process for every worker, which a few cores cannot use.
            "run": {"port": self.ports.inference, "num_api_servers": settings.workers, "access_log": False},
        }
        return [environment("litserve") / "python", "-m", "benchmarks.plain.litserve_app", json.dumps(config)]

    def request(self, model, payload):
        body = {"image": b64encode(payload).decode()} if isinstance(payload, bytes) else {"input": payload}
        return post(f"/{model.name}", "application/json", json.dumps(body).encode())

    def is_loaded(self):
        return self.get("/health").ok


class MLServer(Contender):
    def prepare(self, home):
        settings, ports = self.settings, self.ports
        server = {
            "host": LOOPBACK,
            "http_port": ports.inference,
            "grpc_port": ports.grpc,
            "parallel_workers": settings.workers,  # With 0, the HTTP process runs the models.
            "debug": False,  # the access log
            "metrics_endpoint": None,
            "gzip_enabled": False,
        }
        (home / "settings.json").write_text(json.dumps(server))
        for model in self.models:
            extra = {"steps": self.plain_options(model), "own_thread": settings.model_threads}
            entry = {
                "name": model.name,
                "implementation": "benchmarks.plain.mlserver_runtime.Plain",
                "parameters": {"extra": extra},
            }
            if settings.batch > 1:
                entry |= {"max_batch_size": settings.batch, "max_batch_time": settings.delay / 1000}
            (home / model.name).mkdir()
            (home / model.name / "model-settings.json").write_text(json.dumps(entry))
        return [environment("mlserver") / "mlserver", "start", home]

    def request(self, model, payload):
        if isinstance(payload, list):
            given = {"name": "tensor", "datatype": "FP32", "shape": [1, len(payload[0])], "data": payload[0]}
        else:
            name, text = (
                ("text", payload) if isinstance(payload, str) else ("image", b64encode(payload).decode())
            )
            given = {"name": name, "datatype": "BYTES", "shape": [1, 1], "data": [text]}
        body = json.dumps({"inputs": [given]}).encode()
        return post(f"/v2/models/{model.name}/infer", "application/json", body)

    def parse(self, body):
        (answer,) = json.loads(body)["outputs"][0]["data"]
        return json.loads(answer)

    def is_loaded(self):
        return self.get("/v2/health/ready").ok


class RayServe(Contender):
    def prepare(self, home):
        settings, self._ready = self.settings, home / "ready"
        # A replica binds without SO_REUSEADDR, so it cannot take a port that `Ports` has reserved.
        with socket.create_server((LOOPBACK, 0)) as free:
            self.ports = self.ports._replace(inference=free.getsockname()[1])
        config = {
            "models": {model.name: self.plain_options(model) for model in self.models},
            "batching": {"max_batch_size": settings.batch, "batch_wait_timeout_s": settings.delay / 1000},
            "own_threads": settings.model_threads,
            "replicas": settings.workers,
            "proxy_port": self.ports.management if self._is_direct() else self.ports.inference,
            "folder": str(home / "ray"),
        }
        return [environment("ray") / "python", "-m", "benchmarks.plain.ray_app", json.dumps(config)]

    def variables(self, home):
        variables = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this puts the node on loopback.
            "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
            "RAY_SERVE_ENABLE_DIRECT_INGRESS": str(int(self._is_direct())),
            "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "86400",  # A paused server would fail it.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
        }
        if self._is_direct():
            variables["RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT"] = str(self.ports.inference)
            variables["RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT"] = str(self.ports.inference + 1)
        return variables

    def request(self, model, payload):
        return _post_bytes(f"/{model.name}", payload)

    def is_loaded(self):
        return self._ready.exists()

    def _is_direct(self) -> bool:
        """A single replica needs no proxy to share out requests, so clients use its own port."""
        return self.settings.workers == 1


class Triton(Contender):
    """The server in PyTriton's wheel, without PyTriton's own hop to another Python process."""

    def prepare(self, home):
        shipped, backend = self._packages() / "pytriton/tritonserver", home / "backends/python"
        shutil.copytree(shipped / "backends/python", backend)
        stubs = shipped / "python_backend_stubs" / sysconfig.get_python_version()
        shutil.copy(stubs / "triton_python_backend_stub", backend)
        for model in self.models:
            (folder := home / "models" / model.name / "1").mkdir(parents=True)
            shutil.copy(ROOT / "benchmarks/plain/triton_model.py", folder / "model.py")
            shutil.copy(ROOT / "benchmarks/plain/steps.py", folder)  # The backend ignores PYTHONPATH.
            folder.with_name("config.pbtxt").write_text(self._config(model))
        return [
            shipped / "bin/tritonserver",
            f"--model-repository={home / 'models'}",
            f"--backend-directory={backend.parent}",
            f"--http-address={LOOPBACK}",
            f"--http-port={self.ports.inference}",
            "--http-thread-count=2",
            "--allow-grpc=false",
            "--allow-metrics=false",
            "--log-info=false",
            "--disable-auto-complete-config",  # It would import torch once more for each model.
        ]

    def variables(self, home):
        """The backend embeds Python. It needs libpython, and finds its packages by the first on PATH."""
        libraries = [sysconfig.get_config_var("LIBDIR"), self._packages() / "nvidia_pytriton.libs"]
        programs = [environment("triton"), os.environ["PATH"]]
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "PATH": os.pathsep.join(map(str, programs)),
        }

    def request(self, model, payload):
        """Triton's raw binary request, whose body is the one input."""
        return _post_bytes(
            f"/v2/models/{model.name}/infer", payload, {"Inference-Header-Content-Length": "0"}
        )

    def parse(self, body):
        """After a JSON header and four bytes of length comes the answer."""
        _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        return json.loads(body[end + 4 :])

    def is_loaded(self):
        return self.get("/v2/health/ready").ok

    def _packages(self) -> Path:
        return environment("triton").parent / f"lib/python{sysconfig.get_python_version()}/site-packages"

    def _config(self, model) -> str:
        settings, options = self.settings, json.dumps(self.plain_options(model))
        lines = [
            'backend: "python"',
            f"max_batch_size: {settings.batch}",
            'input { name: "body" data_type: TYPE_STRING dims: 1 }',
            'output { name: "answer" data_type: TYPE_STRING dims: 1 }',
            f"instance_group {{ kind: KIND_CPU count: {settings.workers} }}",
            f'parameters {{ key: "steps" value {{ string_value: {json.dumps(options)} }} }}',
        ]
        if settings.batch > 1:
            lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {settings.delay * 1000} }}")
        return "\n".join(lines)


class Mosec(Contender):
    def prepare(self, home):
        settings, self._home = self.settings, home
        config = {
            "models": {model.name: self.plain_options(model) for model in self.models},
            # mosec reads a wait of 0 as its default of 10 ms.
            "worker": {
                "num": settings.workers,
                "max_batch_size": settings.batch,
                "max_wait_time": max(settings.delay, 1),
            },
        }
        (home / "config.json").write_text(json.dumps(config))
        command = [environment("mosec") / "python", "-m", "benchmarks.plain.mosec_app"]
        command += ["--address", LOOPBACK, "--port", str(self.ports.inference), "--path", home / "sockets"]
        return [*command, "--timeout", "600000", "--log-level", "warning"]

    def request(self, model, payload):
        return _post_bytes(f"/{model.name}", payload)

    def is_loaded(self):
        return len(list(self._home.glob("ready-*"))) >= self.settings.workers * len(self.models)


def _post_bytes(path: str, payload, headers: dict[str, str] | None = None) -> bytes:
    """A picture or a text as it is, and a tensor as JSON."""
    if isinstance(payload, list):
        payload = json.dumps(payload)
    body = payload.encode() if isinstance(payload, str) else payload
    return post(path, "application/octet-stream", body, headers)
