"""Saves the state that a call can reach, and restores it. The diagnostics and `watch` share it."""
