"""What `check_training` needs of JAX."""
