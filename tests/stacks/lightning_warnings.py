"""The warnings of Lightning that say nothing about a test."""

import pytest

LIGHTNING_WARNINGS = [
    # Lightning 2.6 on PyTorch 2.13.
    pytest.mark.filterwarnings(r"ignore:`isinstance\(treespec, LeafSpec\)`:FutureWarning"),
    # These depend on the machine.
    pytest.mark.filterwarnings("ignore:The 'train_dataloader' does not have many workers"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
]
