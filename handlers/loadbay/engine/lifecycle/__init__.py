"""The one owner of each model's state: it loads, replaces, evicts and retries models, and lends them out."""
