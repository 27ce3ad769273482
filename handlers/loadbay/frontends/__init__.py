"""The servers that put an engine behind a socket."""
