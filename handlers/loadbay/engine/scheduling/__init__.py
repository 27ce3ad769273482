"""Each model's queue and batches, timeouts, and the thread or process that runs it."""
