"""The kinds of DATA: folders, label tables, images, PCam's files and slides."""
