"""Launch script for `efficare train`: `horovodrun -np 4 python trainer/train.py` or `torchrun trainer/train.py`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts the script's directory first on sys.path, where trainer.py would shadow the `trainer` package.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]

    from efficare.cli import main

    main(["train", *sys.argv[1:]])
