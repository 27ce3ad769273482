"""A whole backend in one module. Its file is `TOY`, a line break, and one byte for each factor."""

from collections import Counter

from loadbay.failures import Kind
from loadbay.files.formats.file_faults import fault
from loadbay.models.backends.base import Backend, Estimate

MAGIC = b"TOY\n"
closed = []


class Multiplier:
    """No torch module: it multiplies its input by the product of its factors."""

    def __init__(self, factors):
        self.factors = factors

    def __call__(self, values):
        for factor in self.factors:
            values = values * factor
        return values


class Toy(Backend):
    def matches(self, spec):
        return spec.file is not None and spec.file.read_bytes().startswith(MAGIC)

    def check(self, spec):
        if not self.matches(spec):
            yield fault(spec, Kind.ARTIFACT_FORMAT, f"{spec.path} is not a toy.", "Start it with TOY.")
        elif not self.estimate(spec).bytes:
            yield fault(spec, Kind.ARTIFACT_CORRUPT, f"{spec.path} has no factors.", "Add one.")

    def estimate(self, spec):
        return Estimate(spec.file.stat().st_size - len(MAGIC))

    def load(self, spec, device):
        return Multiplier(list(spec.file.read_bytes().removeprefix(MAGIC)))

    def measure(self, module, device):
        return Counter({device: len(module.factors)})

    def facts(self, module):
        return {"factors": module.factors}

    def close(self, module):
        closed.append(module.factors)
