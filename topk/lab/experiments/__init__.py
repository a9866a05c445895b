"""The experiments behind the book's tables and figures."""
