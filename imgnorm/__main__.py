"""Lets ``python -m imgnorm`` run the command line."""

import sys

from imgnorm._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
