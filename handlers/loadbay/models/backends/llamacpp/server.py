"""What runs in a GGUF model's own process."""

import os
import re
from typing import Any, NamedTuple

_WARNINGS_AND_ERRORS = 2

_server: Any = None


class Options(NamedTuple):
    path: str
    socket_path: str
    key: str
    threads: int
    slots: int
    cache_tokens: int
    slots_share_cache: bool
    text_tokens: int
    """The most that an embedder or a ranker reads. It is 0 for a model that generates."""
    pooling: int | None
    """In place of the file's own."""


def start(options: Options) -> list[str]:
    """Starts llama.cpp's server on its own threads. Returns the CPU features that it was built for."""
    global _server
    import xllamacpp

    folder, name = os.path.split(options.socket_path)
    os.chdir(folder)  # A socket's whole path may have only 107 bytes.
    params = xllamacpp.CommonParams()
    params.model.path = options.path
    params.hostnames, params.api_keys, params.ui = [name], [options.key], False
    params.n_parallel, params.n_threads_http = options.slots, options.slots + 4
    params.n_ctx, params.kv_unified = options.cache_tokens, options.slots_share_cache
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = options.threads
    params.n_gpu_layers, params.fit_params, params.warmup = 0, False, False
    params.ctx_shift = False
    # These would move a prompt from one slot to another, and so from one scope to another.
    params.cache_ram_mib, params.cache_idle_slots = 0, False
    # A mapped file that is overwritten would change the model under its requests.
    params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
    # It renders no chats, so a template that it cannot parse must not matter.
    params.chat_template = "chatml"
    if options.text_tokens:
        params.embedding = True
        params.n_batch = params.n_ubatch = max(options.text_tokens, params.n_ubatch)
    if options.pooling:
        params.pooling_type = xllamacpp.llama_pooling_type(options.pooling)
    params.verbosity = _WARNINGS_AND_ERRORS
    _server = xllamacpp.Server(params)
    return re.findall(r"(\w+) = 1", xllamacpp.get_system_info())
