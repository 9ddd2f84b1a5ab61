"""Reading and writing outlines, and labelling tiles by them."""
