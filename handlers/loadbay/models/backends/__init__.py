"""Each backend checks, estimates, loads, measures and closes one kind of model. See `base.Backend`."""
