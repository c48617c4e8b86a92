"""`python -m benchmarks.embed`: measures the cost of each FastText recipe, and both models' scores with its vectors."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Literal

import tyro

from efficare.data.dataset import Dataset
from tests.support.processes import measure_command
from trainer.config import EmbedConfig, FastTextConfig
from trainer.embeddings import get_cache_path

RECIPES = {
    "default": EmbedConfig(),
    "paper": EmbedConfig(preset="paper"),
    "whole": EmbedConfig(preset="paper", fasttext=FastTextConfig(token_budget=0, subword_buckets=2_000_000)),
}


def main(
    dataset: Path,
    recipes: tuple[Literal["default", "paper", "whole"], ...] = ("default", "paper"),
    seeds: int = 2,
    epochs: int = 8,
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        dataset_copy = Dataset(shutil.copytree(dataset, directory / "data/buckets"))
        for name in recipes:
            recipe = RECIPES[name]
            shutil.rmtree(dataset_copy.path / "vectors", ignore_errors=True)
            size_flags = [
                "--token-budget",
                recipe.fasttext.token_budget,
                "--subword-buckets",
                recipe.fasttext.subword_buckets,
            ]
            usage = measure_command("efficare", "embed", "--preset", recipe.preset, *size_flags, cwd=directory)
            print(f"{name}: {usage}", flush=True)
            vectors = get_cache_path(dataset_copy, recipe).read_bytes()
            for preset in ("default", "paper"):
                get_cache_path(dataset_copy, RECIPES[preset]).write_bytes(vectors)
                for seed in range(seeds):
                    flags = ["--preset", preset, "--seed", seed, "--epochs", epochs, "--patience", 0]
                    measure_command("efficare", "train", *flags, cwd=directory)
                    history = (directory / "runs/latest/history.jsonl").read_text().splitlines()
                    best_score = max(json.loads(line)["val/score"] for line in history)
                    print(f"  {preset} model, seed {seed}: validation score {best_score:.3f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
