"""`python -m stoke_lightning`, which is the `stoke` command."""

import sys

from _stoke_command import main

if __name__ == "__main__":
    sys.exit(main())
