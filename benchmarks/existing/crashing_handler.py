"""The usual handler, but for a segfault on an empty list."""

import ctypes

import torch
from ts.torch_handler.base_handler import BaseHandler


class Handler(BaseHandler):
    def preprocess(self, data):
        if not all(row["body"] for row in data):
            ctypes.string_at(0)
        return torch.tensor([row["body"] for row in data])
