"""A checked plan, and the contract between the engine and the runners of its jobs."""
