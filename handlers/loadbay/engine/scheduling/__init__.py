"""Each model's queue, the threads that take batches from it, and their timeouts."""
