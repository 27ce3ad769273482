"""llama.cpp's server as xllamacpp builds it, with its defaults: FILE PORT THREADS SLOTS MAX_LENGTH."""

import signal
import sys

import xllamacpp

if __name__ == "__main__":
    port, threads, slots, max_length = map(int, sys.argv[2:])
    params = xllamacpp.CommonParams()
    params.model.path = sys.argv[1]
    params.hostnames, params.port = ["127.0.0.1"], port
    params.n_parallel, params.n_ctx = slots, slots * max_length
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    server = xllamacpp.Server(params)
    signal.pause()
