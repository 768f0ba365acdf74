"""What the core needs of each framework."""
