"""Trains FastText in a subprocess, which can be killed: the training loop itself ignores Ctrl-C.

    python skipgram.py DIRECTORY OPTIONS

Reads corpus.txt and words.json from DIRECTORY and writes vectors.npy there. OPTIONS are FastText arguments, as JSON.
"""

import json
import sys
from pathlib import Path

import fasttext
import numpy as np

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    model = fasttext.train_unsupervised(str(directory / "corpus.txt"), model="skipgram", **json.loads(sys.argv[2]))
    words = json.loads((directory / "words.json").read_text("utf-8"))
    np.save(directory / "vectors.npy", np.array([model.get_word_vector(word) for word in words], np.float32))
