"""The `topk` command."""
