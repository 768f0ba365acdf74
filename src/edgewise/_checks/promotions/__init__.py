"""find_promotions, free of any framework."""
