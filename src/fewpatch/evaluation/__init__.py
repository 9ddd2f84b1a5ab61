"""Metrics, intervals, significance tests, cross-validation and the leakage check."""
