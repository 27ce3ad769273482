"""Traces whose device or precision matters, for the tests with a GPU and those without."""

import io

import torch
from PIL import Image
from torch import nn


class Positions(nn.Linear):
    """Makes a tensor on its input's device, as BERT does. A trace keeps that device's name."""

    def forward(self, x):
        return super().forward(x) + torch.arange(x.size(1), device=x.device)


def save_positions(path, device="cpu"):
    """[[1, 2]] gives [[2, 5]]."""
    layer = Positions(2, 2, bias=False)
    layer.weight.data = torch.eye(2) * 2
    torch.jit.trace(layer.to(device).eval(), torch.ones(1, 2, device=device)).save(str(path))


class Centred(nn.Module):
    """Lets the other images of a batch change each one's scores."""

    def forward(self, x):
        return x - x.mean(0) / 2


def save_convolutions(path, dtype, mixes=False):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 8, 3)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 26 * 26, 5), *[Centred()] * mixes)
    torch.jit.trace(net.eval(), torch.ones(1, 3, 32, 32)).to(dtype).save(str(path))


COUNTING = """
    class Counting(Model):
        '''Answers with the number of images in the last call of its module.'''

        def load(self):
            return Counter(super().load())

        def postprocess(self, output):
            return self.module.last

    class Counter(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, images):
            self.last = len(images)
            return self.inner(images)
"""


def images_per_call(archive, dtype, mixes=False):
    """How many of four images that arrive together share a call of the module."""
    save_convolutions(archive.folder / "net.pt", dtype, mixes)
    archive.classes(COUNTING)
    archive.config(
        "models: {net: {path: net.pt, class: 'mine:Counting', task: image-classification, size: 32}}"
    )
    Image.radial_gradient("L").save(picture := io.BytesIO(), "PNG")
    return archive.client().batch([("net", picture.getvalue())] * 4)[-1].json()
