"""Slide-level classification from the shape of a heatmap's lesions."""
