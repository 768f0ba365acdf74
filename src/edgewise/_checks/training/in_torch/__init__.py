"""What `check_training` needs of PyTorch."""
