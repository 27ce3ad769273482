import time

from loadbay.engine.crash.backend_pause import BackendPauses
from loadbay.failures import recognise

BUSY = recognise("ERROR NRT:nrt_allocate_neuron_cores  NeuronCore(s) not available - Requested:1 Available:0")


def test_pause_grows_expires_and_spares_other_backends_and_workers_with_cores(tmp_path):
    fresh, running = BackendPauses(tmp_path), BackendPauses(tmp_path)
    running.end("neuron")
    fresh.end("torchscript")

    fresh.begin("neuron", BUSY, died=time.time() - 31)
    assert fresh.obstacle("neuron") is None
    fresh.begin("neuron", BUSY, died=time.time())
    assert 30 < fresh.obstacle("neuron").details["wait_seconds"] <= 60
    assert fresh.obstacle("export") is None
    assert running.obstacle("neuron") is None
