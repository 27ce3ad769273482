"""loadbay and a stock handler, under the same TorchServe with the same settings, or loadbay on its own."""

import json
import shutil
from pathlib import Path

import yaml

from benchmarks.contenders.contender import KEY, Contender
from benchmarks.environments import ROOT
from benchmarks.traffic import post
from benchmarks.workloads import Served
from loadbay.cli.archiver import link

_BASE = "/predictions/zoo/1.0"


class TorchServe(Contender):
    is_jvm = True
    program: tuple[str, ...] = ("torchserve",)

    def command(self, home: Path, archives: list[str]) -> list:
        ports = "".join(f"{key}={value}\n" for key, value in self.ports.properties().items())
        shipped, settings = ROOT / "configs/config.properties", home / "config.properties"
        settings.write_text(f"{shipped.read_text()}\n{ports}")  # A key's last value counts.
        command = [*self.program, "--start", "--foreground", "--no-config-snapshots", "--disable-token-auth"]
        command += ["--ts-config", settings, "--log-config", ROOT / "configs/log4j2.xml"]
        return [*command, "--model-store", home / "store", "--models", *archives]

    def handlers_folder(self) -> Path:
        """For the Python path. Else the workers would import whichever loadbay is installed."""
        handlers = (ROOT / self.settings.checkout / "handlers").resolve()
        if not (handlers / "loadbay").is_dir():
            raise FileNotFoundError(f"{self.settings.checkout} is not a checkout of loadbay.")
        return handlers

    def frontend_keys(self) -> dict:
        workers = dict.fromkeys(["minWorkers", "maxWorkers"], self.settings.workers)
        return workers | {"batchSize": self.settings.batch, "maxBatchDelay": self.settings.delay}

    def post(self, path: str, payload) -> bytes:
        if isinstance(payload, bytes):
            return post(path, "image/jpeg", payload, self.headers())
        if isinstance(payload, str):
            return post(path, "text/plain", payload.encode(), self.headers())
        return post(path, "application/json", json.dumps(payload).encode(), self.headers())


class Loadbay(TorchServe):
    base = _BASE

    @property
    def is_jvm(self):
        return not self.settings.own_server

    def prepare(self, home):
        folder = home / "source/zoo"
        folder.mkdir(parents=True)
        entries = {model.name: self._entry(model) for model in self.models}
        if self.settings.continuous:  # A model may take every slot, as it does on the other servers.
            entries = {name: entry | {"max_queue": self.settings.batch} for name, entry in entries.items()}
        config = self.frontend_keys() | {"continuousBatching": self.settings.continuous, "models": entries}
        if self.settings.memory_budget:
            config["loadbay"] = {"memory_budget": self.settings.memory_budget}
        if self.settings.ranks > 1:
            launch = {"nproc-per-node": self.settings.ranks, "rdzv-endpoint": "127.0.0.1:0"}
            config |= {"parallelType": "tp", "torchrun": launch}
        (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
        shutil.copy(ROOT / "benchmarks/user_classes.py", folder)
        if self.settings.own_server:
            return ["loadbay", "serve", folder, "--port", str(self.ports.inference), *self._own_flags(home)]
        link(folder, home / "store", "zoo")
        return self.command(home, ["zoo=zoo"])

    def python_path(self):
        return [self.handlers_folder(), *super().python_path()]

    def request(self, model, payload):
        return self.post(f"{_BASE}/{model.name}", payload)

    def is_loaded(self):
        workers = self.get(f"{_BASE}/_status").json()["workers"]
        return [worker["state"] for worker in workers] == ["ready"] * self.settings.workers

    def remarks(self):
        return self.get(f"{_BASE}/_status").json()["models"]

    def _own_flags(self, home: Path) -> list:
        flags = [] if self.settings.access_log else ["--no-access-log"]
        if not self.settings.keys:
            return flags
        client = {"key": KEY, "models": [model.name for model in self.models], "rate": "1000000/s"}
        (home / "keys.yaml").write_text(yaml.safe_dump({"bench": client}))
        return [*flags, "--keys", home / "keys.yaml"]

    def _entry(self, model: Served) -> dict:
        if model.archive:
            return {"path": str(model.archive), "load": "lazy" if model.lazy else "eager"}
        if model.task == "waiting":
            return {"class": "user_classes:Waiting"}
        entry = {"path": str(model.file), "task": model.task}
        if model.task == "text-generation":
            entry |= {
                "path": str(model.gguf or model.folder),
                "max_length": model.max_length,
                "max_new_tokens": 1,
            }
            entry["load"] = "lazy" if model.lazy else "eager"
        elif model.task.startswith("text"):
            entry["tokenizer"] = str(model.folder / "tokenizer")
        if model.isolate:
            entry["isolate"] = True
        if model.task == "tensor":
            entry["batch"] = self.settings.batch > 1
        if model.task.endswith("classification"):
            entry["labels"] = str(model.folder / "index_to_name.json")
        if model.task.startswith("image"):
            entry |= {"resize": 256, "interpolation": "bicubic"}
            if self.settings.replicas > 1:
                entry["replicas"] = self.settings.replicas
        if self.settings.optimize:
            entry["optimize"] = True
        if self.settings.dtype != "float32":
            entry["dtype"] = self.settings.dtype
        return entry


class Stock(TorchServe):
    def prepare(self, home):
        (store := home / "store").mkdir()
        return self.command(home, [f"{model.name}={self._add(model, store).name}" for model in self.models])

    def _add(self, model: Served, store: Path) -> Path:
        if model.archive:
            return Path(shutil.copy(model.archive, store))
        archive = store / model.name
        (archive / "MAR-INF").mkdir(parents=True)
        (archive / "model.pt").symlink_to(model.file)
        shutil.copy(ROOT / "benchmarks/plain/stock_handler.py", archive)
        config = self.frontend_keys() | {"handler": self.plain_options(model)}
        (archive / "config.yaml").write_text(yaml.safe_dump(config))
        files = {"serializedFile": "model.pt", "handler": "stock_handler.py", "configFile": "config.yaml"}
        manifest = {
            "runtime": "python",
            "model": {"modelName": model.name, "modelVersion": "1.0", **files},
        }
        (archive / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
        return archive

    def request(self, model, payload):
        return self.post(f"/predictions/{model.name}", payload)

    def is_loaded(self):
        described = [self.get(f"/models/{one.name}", self.ports.management).json()[0] for one in self.models]
        states = [worker["status"] for model in described for worker in model["workers"]]
        return states == ["READY"] * self.settings.workers * len(self.models)


class LoadbayStart(Stock):
    """Stock's deployment, with `loadbay serve` in place of the word `torchserve`."""

    is_jvm = False
    program = ("loadbay", "serve")

    def python_path(self):
        return [self.handlers_folder(), *super().python_path()]
