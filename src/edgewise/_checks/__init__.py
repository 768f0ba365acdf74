"""The diagnostics, one question each."""
