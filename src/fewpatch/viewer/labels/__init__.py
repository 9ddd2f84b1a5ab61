"""What the user has labelled: the store, and what its actions add up to."""
