"""A task's own steps give the same values whatever defaults some class has left in torch."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from loadbay import Request
from loadbay.models.tasks.trees import tensors_in
from tests.models.tasks.test_image import PHOTO, saved
from tests.models.tasks.test_text import FILES, Masked

TEXT = {"tokenizer": "tokenizer.json", "files": FILES}
PROTOCOL = {
    "inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [0.1, 490007.0, 3]}],
    "parameters": {"binary_data_output": True},
}
CASES = {
    "nested": (nn.Identity, {"warmup": {"shape": [1, 3]}}, json.dumps([[0.1, 490007.0, 3]]).encode()),
    "array": (nn.Identity, {}, np.array([0.1, 490007.0], np.float32)),
    "protocol": (nn.Identity, {}, PROTOCOL),
    "image": (nn.Flatten, {"task": "image-classification", "size": 4}, saved(PHOTO)),
    "classes": (Masked, {"task": "text-classification", **TEXT}, ["a b c", "d"]),
    "embedding": (Masked, {"task": "text-embedding", **TEXT}, ["a b c", "d"]),
}


@contextmanager
def half_precision():
    torch.set_default_dtype(torch.float16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def meta_device():
    if not hasattr(torch, "set_default_device"):
        pytest.skip("This torch has no default device.")
    return torch.device("meta")


@pytest.mark.parametrize("defaults", [half_precision, meta_device])
@pytest.mark.parametrize("case", CASES)
def test_answers_do_not_follow_torchs_defaults(assemble, case, defaults):
    make, keys, body = CASES[case]
    module = make()

    def answers():
        task, model = assemble(module, **keys)
        task.warm_up(model)
        request = Request(body)
        given = [tensor.tolist() for tensor in tensors_in(model.preprocess(request))]
        from_a_class = task.postprocess([0.1234567, 1.7654321])
        return given, task.answer(model.predict([request])[0], request), from_a_class

    usual = answers()
    with defaults():
        assert answers() == usual
