"""Running models in this process: a batch, its device, its threads and its memory."""
