"""A study's scores as tables, curves and sentences."""
