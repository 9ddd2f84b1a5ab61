"""Tables as people save them: their cells, what their headings and values mean, and writing label tables."""
