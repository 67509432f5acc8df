"""A reader for each format of table. All give a header, and batches of columns."""
