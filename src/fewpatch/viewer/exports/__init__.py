"""What a user leaves with: a model, a label table, annotations for QuPath, and the commands that take them."""
