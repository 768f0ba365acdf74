"""``python -m edgewise train.py``"""

import sys

from edgewise._checks.training.command import main

if __name__ == "__main__":
    sys.exit(main())
