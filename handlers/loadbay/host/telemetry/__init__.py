"""A worker's telemetry: tags on its log lines, load progress, and a trace."""
