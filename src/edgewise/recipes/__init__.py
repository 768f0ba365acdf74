"""Worked code that the guides show. Each module stands alone, so that you can copy it.

Give your copy another name: a file called ``jax.py`` or ``torch.py`` imports itself.
"""
