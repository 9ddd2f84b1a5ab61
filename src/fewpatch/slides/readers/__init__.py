"""Reading pixels and resolution from each slide and image format."""
