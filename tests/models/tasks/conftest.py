import pytest
import torch
import yaml

from loadbay import Model
from loadbay.models.tasks import task_class
from tests.support.configs import read_config


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    """Builds a task and its model from a module, config keys and files."""

    def build(module, cls=Model, files=(), **keys):
        folder = tmp_path_factory.mktemp("model")
        for name, content in dict(files).items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        entry = {"models": {"m": {"path": "m.pt", **keys}}}
        (folder / "model-config.yaml").write_text(yaml.safe_dump(entry, sort_keys=False))
        config = read_config(folder, "model-config.yaml", dict)
        assert not config.failures
        spec = config.specs["m"]
        task, model = task_class(spec)(spec, torch.device("cpu")), cls()
        model.module, model._loadbay_steps = module, task
        return task, model

    torch.manual_seed(0)
    return build


@pytest.fixture
def counted():
    """Records the shape of the first input of each call of a module."""

    class Counted:
        def __init__(self, module):
            self.forward, self.shapes = module.forward, []

        def __call__(self, *args, **kwargs):
            self.shapes.append(list([*args, *kwargs.values()][0].shape))
            return self.forward(*args, **kwargs)

    return Counted
