"""`check_training`: observes a real training run, and applies a table of rules to it."""
