"""The book's data sets and example images."""
