"""The servers under comparison."""

from benchmarks.contenders.contender import CONTINUOUS, OWN_SERVER, Contender, Settings
from benchmarks.contenders.llama_cpp import LlamaCpp
from benchmarks.contenders.peers import LitServe, MLServer
from benchmarks.contenders.torchserve import Loadbay, LoadbayStart, Stock

__all__ = ["CONTINUOUS", "OWN_SERVER", "SERVERS", "Contender", "Settings"]

SERVERS = {
    "loadbay": Loadbay,
    "loadbay-start": LoadbayStart,
    "stock": Stock,
    "litserve": LitServe,
    "mlserver": MLServer,
    "llamacpp": LlamaCpp,
}
