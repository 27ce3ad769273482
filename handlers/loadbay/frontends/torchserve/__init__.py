"""TorchServe's batches in, responses out."""
