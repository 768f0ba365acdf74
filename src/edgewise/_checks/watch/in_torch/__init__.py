"""How watch saves, stops and tests a step in PyTorch."""
