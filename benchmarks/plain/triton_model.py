"""A model for Triton's Python backend. Its one input is a request's body, and its output the answer's."""

import json

import numpy as np
import triton_python_backend_utils as backend
from steps import steps


class TritonPythonModel:
    def initialize(self, args):
        options = json.loads(args["model_config"])["parameters"]["steps"]["string_value"]
        self.steps = steps(**json.loads(options))

    def execute(self, requests):
        bodies = [request.inputs()[0].as_numpy().item() for request in requests]
        outputs = [backend.Tensor("answer", np.array([[one]], object)) for one in self.steps.answer(bodies)]
        return [backend.InferenceResponse([output]) for output in outputs]
