"""A worker's telemetry: tags on its log lines, load progress, spans, and a trace."""
