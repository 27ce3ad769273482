"""loadbay's own server. Its frontend imports no torch, and supervises the workers that do."""
