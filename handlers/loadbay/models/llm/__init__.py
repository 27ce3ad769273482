"""Language models: their checks, the model runner, the scheduler, sampling and the key-value cache."""
