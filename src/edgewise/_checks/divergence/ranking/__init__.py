"""Ranks the modules of two models that differ all along, as a quantised copy does."""
