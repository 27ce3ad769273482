"""A TorchServe deployment, served as it is: its flags, config.properties, model store and APIs."""
