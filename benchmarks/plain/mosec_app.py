"""A mosec server with a route and workers for each model. `config.json` is in the working folder."""

import json
import os
from pathlib import Path

import mosec

from benchmarks.plain.steps import steps  # Before the fork, so that the workers share torch.


class Plain(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.steps = steps(**json.loads(os.environ["STEPS"]))
        Path(f"ready-{os.getpid()}").touch()

    def deserialize(self, data):
        return bytes(data)

    def forward(self, data):
        return self.steps.answer(data) if self.max_batch_size > 1 else self.steps.answer([data])[0]

    def serialize(self, data):
        return data


if __name__ == "__main__":
    config, server = json.loads(Path("config.json").read_text()), mosec.Server()
    for name, options in config["models"].items():
        env = [{"STEPS": json.dumps(options)}] * config["worker"]["num"]
        server.append_worker(Plain, route=f"/{name}", env=env, start_method="fork", **config["worker"])
    server.run()
