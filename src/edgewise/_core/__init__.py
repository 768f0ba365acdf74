"""What every diagnostic shares. It imports no framework."""
