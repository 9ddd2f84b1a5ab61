"""Running encoders: devices, runtimes, the embedding cache and classification."""
