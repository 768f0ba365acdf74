"""How check_grad evaluates and differentiates in PyTorch."""
