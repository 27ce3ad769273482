"""Each rank's peak private memory while two ranks load SmolLM2-360M-Instruct in float32 and run a step."""

import multiprocessing
import tempfile
import threading
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from loadbay.engine.follower import start_ranks
from tests.support.engines import engine_for
from tests.support.llms import tiny

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIB = 1 << 20


def private(pid):
    """`RssAnon`. The pages of a mapped shard are the page cache's, and the kernel can take them back."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def main():
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    start_ranks(2)
    pids = [psutil.Process().pid, *(child.pid for child in multiprocessing.active_children())]
    with tempfile.TemporaryDirectory() as scratch:
        # The bare runtime is a rank that has imported everything and joined its group, for a tiny model.
        engine_for(tiny(Path(scratch, "tiny")), ranks=2).close()
        bare = [private(pid) for pid in pids]
        peaks, done = list(bare), threading.Event()

        def watch():
            while not done.wait(0.005):
                peaks[:] = map(max, peaks, map(private, pids))

        threading.Thread(target=watch, daemon=True).start()
        engine = engine_for(model, ranks=2, folder=Path(scratch))
        engine.step({0: range(32)})
        done.set()
    print(f"Rank 0's share of the weights: {engine.weight_bytes / MIB:.0f} MiB; no rank's is larger")
    for rank, (before, peak) in enumerate(zip(bare, peaks, strict=True)):
        added = (peak - before) / MIB
        print(f"rank {rank}: bare {before / MIB:.0f} MiB, peak {peak / MIB:.0f} MiB, added {added:.0f} MiB")
    print(f"rank 0 added {(peaks[0] - bare[0]) / engine.weight_bytes:.2f} times its share")


if __name__ == "__main__":
    main()
