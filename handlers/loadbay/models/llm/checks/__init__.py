"""Checks a Hugging Face folder from its config and the headers of its shards. No weight is read."""
