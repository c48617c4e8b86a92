"""Token vectors: FastText trained on the corpus of the training split and optionally retrofitted, or random.

FastText subsamples frequent words but must still read them all, and their vectors converge early. It is therefore
trained on a sample of the corpus that contains every word.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
lazy import torch
lazy from torch import nn

from efficare.data.dataset import Dataset
from efficare.models.registry import get_model_entry
from efficare.utils.console import log_info
from efficare.utils.errors import require
from efficare.utils.locations import is_url
from efficare.utils.outputs import write_file_atomically
from efficare.utils.workers import get_cpu_count
from trainer.config import EmbedConfig, TrainConfig
lazy from efficare.models.events import RANDOM_VECTOR_STD

DIMENSIONS = 100
WINDOW = 15
# For `Recipe.use_fast_embeddings`. FastText's defaults, 5 epochs and subwords of 3 to 6 characters, are much slower.
# The paper's model needs those defaults, since a token's vector is its only representation of the token.
FAST_PRESET = {"epoch": 1, "lr": 0.1, "minn": 5, "maxn": 5}
# With fewer threads, FastText leaves part of its matrix uninitialized: each thread fills one tenth.
MIN_THREADS = 11
RETROFIT_BATCH_SIZE = 128
RETROFIT_LEARNING_RATE = 0.02


def build_embeddings(config: EmbedConfig) -> None:
    dataset = Dataset(config.dataset)
    vectors = load_fasttext_vectors(dataset, config)
    log_info(f"Vectors for {len(vectors):,} tokens are in {get_cache_path(dataset, config)}")


def uses_fast_preset(config: EmbedConfig) -> bool:
    return get_model_entry(config.preset).recipe.use_fast_embeddings and config.fasttext.token_budget > 0


def get_cache_path(dataset: Dataset, config: EmbedConfig) -> Path:
    recipe = f"{config.fasttext.token_budget}{'-quick' * uses_fast_preset(config)}-{config.fasttext.subword_buckets}"
    return dataset.path / "vectors" / f"fasttext-{recipe}.safetensors"


def get_unique_words(dataset: Dataset) -> tuple[pa.Array, np.ndarray]:
    """Return the unique words and each token's index into them. Items with the same label have the same word."""
    words = dataset.read_table("vocabulary.parquet")["word"].combine_chunks().dictionary_encode()
    return words.dictionary, words.indices.to_numpy()


def load_token_vectors(dataset: Dataset, config: TrainConfig) -> np.ndarray:
    if config.embeddings != "random":
        return load_fasttext_vectors(dataset, config)
    words, word_index = get_unique_words(dataset)
    vectors = np.random.default_rng(config.seed).normal(0, RANDOM_VECTOR_STD, (len(words), DIMENSIONS))
    return vectors.astype(np.float32)[word_index]


def load_fasttext_vectors(dataset: Dataset, config: EmbedConfig) -> np.ndarray:
    """Return one vector per token of the dataset's vocabulary, training FastText on a cache miss."""
    path = get_cache_path(dataset, config)
    if not path.exists():
        with write_file_atomically(path) as temporary:
            temporary.write_bytes(safetensors.numpy.save({"vectors": train_fasttext(dataset, config)}))
    return safetensors.numpy.load(path.read_bytes())["vectors"]


def train_fasttext(dataset: Dataset, config: EmbedConfig) -> np.ndarray:
    from trainer import skipgram

    start_time = time.perf_counter()
    corpus_size = dataset.manifest.corpus.tokens
    require(corpus_size, f"{dataset.path} has no item with at least five training patients; build from more patients")
    words, word_index = get_unique_words(dataset)
    # The corpus is patient data, so it is written inside the dataset directory if that is local.
    parent_directory = None if is_url(dataset.path) else dataset.path / "vectors"
    with tempfile.TemporaryDirectory(prefix=".corpus-", dir=parent_directory) as directory:
        sentences = sample_sentences(dataset, config.fasttext.token_budget)
        token_count = write_corpus(Path(directory, "corpus.txt"), sentences, words.take(word_index))
        log_info(f"FastText is reading {token_count:,} of the corpus's {corpus_size:,} tokens")
        Path(directory, "words.json").write_text(json.dumps(words.to_pylist()), "utf-8")
        options = {
            "dim": DIMENSIONS,
            "ws": WINDOW,
            "minCount": 1,
            "bucket": config.fasttext.subword_buckets,
            "thread": max(MIN_THREADS, get_cpu_count()),
            "verbose": 2 if sys.stderr.isatty() else 0,
            **(FAST_PRESET if uses_fast_preset(config) else {}),
        }
        exit_code = run_subprocess([sys.executable, "-P", skipgram.__file__, directory, json.dumps(options)])
        require(not exit_code, f"FastText failed with code {exit_code}; run it again, or pass --embeddings random")
        vectors = np.load(Path(directory, "vectors.npy"))
    require(np.isfinite(vectors).all(), "FastText diverged; run it again, or pass --embeddings random")
    log_info(f"Learned {len(words):,} vectors in {time.perf_counter() - start_time:.0f} s")
    return vectors[word_index]


def run_subprocess(command: list[str]) -> int:
    """Return the exit code. On Ctrl-C, kill the process and wait for it to exit, which `subprocess.run` does not."""
    process = subprocess.Popen(command)
    try:
        # A timeout makes the wait poll. A blocking wait would miss Ctrl-C once a library has replaced the handler.
        return process.wait(math.inf)
    finally:
        process.kill()
        process.wait()


def read_corpus_parts(dataset: Dataset) -> Iterator[pa.ListArray]:
    for path in sorted((dataset.path / "corpus").glob("*.parquet")):
        if len(sentences := dataset.read_table(f"corpus/{path.name}")["tokens"].combine_chunks()):
            yield sentences


def sample_sentences(dataset: Dataset, budget: int) -> Iterator[pa.ListArray]:
    """Sample sentences with probability inverse to their rarest token's count. Every token occurs at least once."""
    if not 0 < budget < dataset.manifest.corpus.tokens:
        yield from read_corpus_parts(dataset)
        return
    vocabulary_size = dataset.read_table("vocabulary.parquet").num_rows
    counts = sum(np.bincount(part.values.to_numpy(), minlength=vocabulary_size) for part in read_corpus_parts(dataset))
    counts = np.asarray(counts, np.int32)

    def get_min_counts(sentences: pa.ListArray) -> np.ndarray:
        return np.minimum.reduceat(counts[sentences.values.to_numpy()], sentences.offsets.to_numpy()[:-1])

    tokens_by_min_count = np.zeros(counts.max() + 1)
    for part in read_corpus_parts(dataset):
        np.add.at(tokens_by_min_count, get_min_counts(part), np.diff(part.offsets.to_numpy()))
    (min_counts,) = np.nonzero(tokens_by_min_count)
    quotas = np.geomspace(1e-3, counts.max(), 400)
    expected = [(tokens_by_min_count[min_counts] * np.minimum(1, quota / min_counts)).sum() for quota in quotas]
    quota = np.interp(budget, expected, quotas)

    rng = np.random.default_rng(0)
    unseen = counts > 0
    sample = []
    for part in read_corpus_parts(dataset):
        tokens = part.values.to_numpy()
        mask = rng.random(len(part)) * get_min_counts(part) < quota
        sample.append(part.filter(mask))
        unseen[sample[-1].flatten().to_numpy()] = False
        missed = np.flatnonzero(unseen[tokens])
        first = missed[np.unique(tokens[missed], return_index=True)[1]]
        sample.append(part.take(np.unique(np.searchsorted(part.offsets.to_numpy(), first, side="right") - 1)))
        unseen[tokens[first]] = False
    joined = pa.concat_arrays(sample)
    yield joined.take(rng.permutation(len(joined)))


def write_corpus(path: Path, parts: Iterator[pa.ListArray], token_words: pa.Array) -> int:
    token_count = 0
    with path.open("w", encoding="utf-8") as file:
        for part in parts:
            words = pa.ListArray.from_arrays(part.offsets, token_words.take(part.values))
            file.writelines(line + "\n" for line in pc.binary_join(words, " ").to_pylist())
            token_count += len(part.values)
    return token_count


def retrofit_vectors(vectors: torch.Tensor, seed: int) -> torch.Tensor:
    """Return the hidden layer of a linear autoencoder after one epoch on the vectors (Rethmeier and Plank, 2019).

    The result varies with `seed` by design, so that validation can select among candidates.
    """
    torch.manual_seed(seed)
    dimensions = vectors.shape[1]
    autoencoder = nn.Sequential(nn.Linear(dimensions, dimensions), nn.Linear(dimensions, dimensions))
    optimizer = torch.optim.Adam(autoencoder.parameters(), RETROFIT_LEARNING_RATE)
    for batch in vectors[torch.randperm(len(vectors))].split(RETROFIT_BATCH_SIZE):
        optimizer.zero_grad()
        nn.functional.mse_loss(autoencoder(batch), batch).sqrt().backward()
        optimizer.step()
    return autoencoder[0](vectors).detach()
