"""`optimize` and `dtype`: finds a faster form of a module, and caches it."""
