"""loadbay as a TorchServe handler, and all that follows from TorchServe's keys."""
