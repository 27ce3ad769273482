"""Settings of this process: device placement, CPU threads, the allocator and precision."""
