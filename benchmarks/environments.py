"""The peers' own Python environments, installed from PyPI on first use."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = {
    "litserve": ["litserve==0.2.19"],
    # With httptools, uvicorn parses HTTP in C, as it does under LitServe. MLServer's workers die at
    # their start on newer uvloops, whose `get_event_loop` no longer makes a loop.
    "mlserver": [
        "mlserver==1.7.1",
        "httptools",
        "uvloop==0.21.0",
        f"onnxruntime=={version('onnxruntime')}",
        # Left to itself, pip finds no set of OpenTelemetry's packages that fit each other.
        "opentelemetry-sdk==1.34.1",
        "opentelemetry-exporter-otlp-proto-grpc==1.34.1",
        "opentelemetry-instrumentation-fastapi==0.55b1",
        "opentelemetry-instrumentation-grpc==0.55b1",
    ],
    "ray": ["ray[serve]==2.61.0"],
    "triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],  # It refuses NumPy 2.
    "mosec": ["mosec==0.9.8"],
}
# These do the work on each request, so every contender has the versions that loadbay has.
SHARED = ("numpy", "orjson", "pillow", "tokenizers")


def environment(peer: str) -> Path:
    """The `bin` folder of an environment that holds `peer` and our torch."""
    folder = ROOT / f".venv-{peer}"
    own = {requirement.partition("==")[0] for requirement in PEERS[peer]}
    wanted = [*PEERS[peer], "torch", *(f"{name}=={version(name)}" for name in SHARED if name not in own)]
    pins = ROOT / "constraints.txt"
    stamp, recipe = folder / "installed", f"{folder}\n{wanted}\n{pins.read_text()}"
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Installing {peer} into {folder.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "-c", pins, *wanted], check=True)
        stamp.write_text(recipe)
    return folder / "bin"
