"""The rules of promotion in PyTorch."""
