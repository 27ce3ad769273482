"""Records what a worker is doing, so that the next one can name the model that killed it."""
