"""check_grad, free of any framework. ``check.py`` is the outline."""
