"""The spark-submit entry point of `efficare build`."""

import sys

from efficare.cli import main

if __name__ == "__main__":
    main(["build", *sys.argv[1:]])
