"""Files, local and remote: their formats, identities, downloads and changes."""
