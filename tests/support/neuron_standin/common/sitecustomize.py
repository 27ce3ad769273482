"""Every Python process imports this. It shows loadbay the stand-in's /dev and /sys in place of the host's."""

import os
from pathlib import Path

from loadbay.host import neuron

neuron.ROOT = Path(os.environ["STANDIN_MACHINE"])
