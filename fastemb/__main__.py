"""Runs the command line as ``python -m fastemb``."""

import sys

from fastemb.cli import main

if __name__ == "__main__":
    sys.exit(main())
