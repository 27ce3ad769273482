import json
import shutil

import pytest

import loadbay
from loadbay.models.backends.deepspeed.model_check import read_load_plan
from tests.support.configs import inspect
from tests.support.llms import tiny


class Llm:
    """An archive folder with one language model, `chat`, in `m/`."""

    def __init__(self, folder, saved):
        self.folder, self.model, self._saved = folder, folder / "m", saved
        self.use("llama", max_shard_size="100KB")

    def use(self, family, **options):
        key = repr((family, options))
        if key not in self._saved:
            self._saved[key] = tiny(self._saved["factory"].mktemp(family), family, **options)
        shutil.rmtree(self.model, ignore_errors=True)
        shutil.copytree(self._saved[key], self.model)
        self.shards = sorted(
            path.name for path in self.model.iterdir() if path.suffix in (".safetensors", ".bin")
        )

    def write(self, name, data):
        (self.folder / name).write_text(json.dumps(data, indent=1))

    def listing(self, checkpoints, **keys):
        self.write(
            "checkpoints.json", {"type": "ds_model", "version": 1.0, "checkpoints": checkpoints} | keys
        )
        return "checkpoint: checkpoints.json"

    def edit_config(self, **keys):
        self.write("m/config.json", json.loads((self.model / "config.json").read_text()) | keys)

    def check(self, entry="", head="", ranks=1, device="cpu", path="m"):
        torchrun = f"{{nproc-per-node: {ranks}, rdzv-backend: loadbay}}"
        launch = f"parallelType: tp\ntorchrun: {torchrun}\n" if ranks > 1 else ""
        top = f"minWorkers: 1\nmaxWorkers: 1\ndeviceType: {device}\n{launch}{head}"
        (self.folder / "model-config.yaml").write_text(f"{top}\nmodels:\n  chat: {{path: {path}, {entry}}}\n")
        return loadbay.check(self.folder)

    def errors(self, *args, **options):
        return [failure for failure in self.check(*args, **options).failures if failure.severity == "error"]

    def load_plan(self, *args, **options):
        assert self.errors(*args, **options) == []
        return read_load_plan(inspect(self.folder).config.specs["chat"])


@pytest.fixture(scope="session")
def saved_llms(tmp_path_factory):
    return {"factory": tmp_path_factory}


@pytest.fixture
def llm(tmp_path, saved_llms):
    return Llm(tmp_path / "archive", saved_llms)
