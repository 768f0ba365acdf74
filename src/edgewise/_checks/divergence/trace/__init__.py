"""Saved traces: one side of a comparison, recorded in one process and read in another."""
