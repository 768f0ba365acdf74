"""Catches the first step of a run that is not finite."""
