"""What the notebooks share. It needs the `book` extra and a checkout of the repository."""
