"""What the labels say about the tissue: quick fits for the screen, and the model that is saved."""
