"""The servers under comparison."""

from benchmarks.contenders.contender import CONTINUOUS, OWN_SERVER, Contender, Settings
from benchmarks.contenders.llama_cpp import LlamaCpp
from benchmarks.contenders.peers import LitServe, MLServer, Mosec, RayServe, Triton
from benchmarks.contenders.torchserve import Loadbay, LoadbayStart, Stock

__all__ = ["CONTINUOUS", "FRONTENDS", "OWN_SERVER", "PEERS", "SERVERS", "Contender", "Settings"]

SERVERS = {
    "loadbay": Loadbay,
    "loadbay-start": LoadbayStart,
    "stock": Stock,
    "litserve": LitServe,
    "mlserver": MLServer,
    "ray": RayServe,
    "triton": Triton,
    "mosec": Mosec,
    "llamacpp": LlamaCpp,
}
FRONTENDS = ("loadbay", "loadbay-server")
PEERS = ("stock", "litserve", "mlserver", "ray", "triton", "mosec")
