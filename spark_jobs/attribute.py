"""The spark-submit entry point of `efficare explain`."""

import sys

from efficare.cli import main

if __name__ == "__main__":
    main(["explain", *sys.argv[1:]])
