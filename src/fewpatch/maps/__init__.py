"""Scanning slides into maps, and measuring and drawing them."""
