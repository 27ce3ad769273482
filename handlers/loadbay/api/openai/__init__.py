"""OpenAI's completions and chat, under `BASE/v1`."""
