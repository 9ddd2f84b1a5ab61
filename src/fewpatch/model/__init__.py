"""Encoders, heads and the model file."""
