"""The plans, protocols and runs of `compare`."""
