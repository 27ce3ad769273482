"""OpenAI's routes, under `BASE/v1`."""
