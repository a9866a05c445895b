"""Statistics, verdicts, tables and figures."""
