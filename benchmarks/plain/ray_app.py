"""A Ray Serve deployment whose replicas each hold every model. Its argument is the configuration, as JSON."""

import asyncio
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray import serve
from ray._private.node import Node
from starlette.responses import Response

LOOPBACK = "127.0.0.1"
A_DAY = 86_400  # Between health checks, which a paused server would fail.


class Plain:
    def __init__(self, config):
        _keep_replica_on_loopback()
        self.models = {f"/{name}": _model(options, config) for name, options in config["models"].items()}

    async def __call__(self, request):
        answer = await self.models[request.scope["path"]](await request.body())
        return Response(answer, media_type="application/json")


def _model(options, config):
    from benchmarks.plain.steps import steps  # Here, so that only the replicas import torch.

    model = steps(**options)
    thread = ThreadPoolExecutor(1) if config["own_threads"] else None

    async def answer_all(bodies):
        if thread:
            return await asyncio.wrap_future(thread.submit(model.answer, bodies))
        return model.answer(bodies)

    async def answer_one(body):
        return (await answer_all([body]))[0]

    if config["batching"]["max_batch_size"] == 1:
        return answer_one
    return serve.batch(**config["batching"])(answer_all)


def _keep_replica_on_loopback():
    """A replica opens a gRPC port on every interface, and no setting changes that."""
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, address: server.add_insecure_port(f"{LOOPBACK}:0")


def _omit_dashboard_process(node, **options):
    """With the dashboard and usage statistics both off, it still asks the clouds' metadata addresses."""
    node._webui_url = None


if __name__ == "__main__":
    config = json.loads(sys.argv[1])
    Node.start_api_server = _omit_dashboard_process
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        num_gpus=0,
        resources={"TPU": 0},  # A TPU that Ray finds is looked up at a metadata address.
        object_store_memory=80 << 20,
        _temp_dir=config["folder"],
        _system_config={"health_check_period_ms": A_DAY * 1000},
    )
    logs = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(http_options={"host": LOOPBACK, "port": config["proxy_port"]}, logging_config=logs)
    deployment = serve.deployment(
        Plain,
        num_replicas=config["replicas"],
        max_ongoing_requests=1000,
        health_check_period_s=A_DAY,
        ray_actor_options={"num_cpus": 0},
        logging_config=logs,
    )
    serve.run(deployment.bind(config))
    Path("ready").touch()
    signal.pause()
