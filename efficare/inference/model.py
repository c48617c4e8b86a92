"""The Python API of a trained model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.inference.attribution import global_attribution
from efficare.inference.attribution.gradients import Explainer, select_stays, select_target
from efficare.inference.attribution.tables import explain_stays
from efficare.inference.context import InferenceContext
from efficare.inference.online import state_file
from efficare.inference.online.inputs import Table
from efficare.inference.online.scorer import Scorer
from efficare.inference.online.whole_stays import predict_stays
from efficare.io.dialect import Dialect


class Model:
    """A trained model, for prediction, online scoring and attribution.

    The `dialect` keywords are `timezone`, `date_order`, `decimal`, `missing_codes` and `true_values`, as for
    `efficare build`. `timezone` defaults to that of the data that the model was trained or calibrated on.
    """

    def __init__(self, model: str | Path, tracking_uri: str | None = None) -> None:
        self.name = str(model)
        self.bundle = load_bundle(model, tracking_uri)
        self.tasks = [task.name for task in self.bundle.tasks]

    def predict(self, stays: Table, events: Table, **dialect: Any) -> pd.DataFrame:
        """Predict every task for each stay and whole hour, in the format of `efficare predict`."""
        return predict_stays(self.bundle, stays, events, self.get_dialect(dialect))

    def scorer(self, state: str | Path | None = None, **dialect: Any) -> Scorer:
        """Create a scorer, empty or restored from the `Scorer.save` file `state`. `dialect` overrides the saved one."""
        scorer = Scorer(self.bundle, self.get_dialect(dialect))
        if state is not None:
            scorer.parser, scorer.stay_states = state_file.read_state(Path(state), self.bundle)
            scorer.parser.update_dialect(dialect, has_stays=bool(scorer.stay_states))
        return scorer

    def get_dialect(self, options: Mapping[str, Any]) -> Dialect:
        return Dialect(**{"timezone": self.bundle.rules.timezone, **options})

    def explain(
        self,
        dataset: str | Path,
        stay_ids: Sequence[object] | str | int = (),
        task: str | None = None,
        phenotype: str | None = None,
        hour: int | None = None,
        split: str = "test",
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the two tables of `efficare explain` for `stay_ids`, or else for `split`. Spark is not needed."""
        opened_dataset = Dataset(dataset)
        explainer = Explainer(self.bundle, select_target(self.bundle, task, phenotype))
        stay_ids = np.atleast_1d(np.asarray(stay_ids, object)).tolist()
        table = opened_dataset.get_stays("all" if stay_ids else split)
        rows, hours, _ = select_stays(table, stay_ids, hour, explainer.target.task)
        attributions, stays = explain_stays(explainer, opened_dataset, table.take(rows), hours)
        return attributions.to_pandas(), stays.to_pandas()

    def top_tokens(self, dataset: str | Path, attributions: pd.DataFrame) -> pd.DataFrame:
        """Rank the tokens by descending mean attribution, with their event and patient counts."""
        return global_attribution.compute_top_tokens(attributions, Dataset(dataset).all_stays, self.bundle.vocabulary)

    def filters(self, dataset: str | Path, split: str = "train", stays: int = 1000) -> pd.DataFrame:
        """Return the tokens that most activate each event filter. A filter with zero activation is inactive."""
        return global_attribution.compute_filter_activations(self.create_context(dataset, split).sample(stays))

    def relevance(self, dataset: str | Path, split: str = "train", stays: int = 1000) -> pd.DataFrame:
        """Return the positive and negative contributions of each source and pooling to each task's output."""
        return global_attribution.compute_relevance(self.create_context(dataset, split).sample(stays))

    def neighbours(self, token: str, count: int = 10) -> pd.DataFrame:
        return global_attribution.find_nearest_tokens(self.bundle, token, count)

    def create_context(self, dataset: str | Path, split: str) -> InferenceContext:
        return InferenceContext(self.name, self.bundle, Dataset(dataset), split)
