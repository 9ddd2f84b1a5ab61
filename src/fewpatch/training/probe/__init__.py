"""Few-shot classifiers on a frozen encoder's features."""
