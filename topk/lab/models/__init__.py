"""The book's models and their training recipes."""
