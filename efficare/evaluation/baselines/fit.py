"""Fits a baseline to a task. Hyperparameters are selected on the validation split, as the networks' best epoch is."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression, Ridge
lazy from sklearn.preprocessing import StandardScaler
lazy from sklearn.utils import gen_batches
lazy from threadpoolctl import ThreadpoolController

from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents
from efficare.data.reading import map_stays
from efficare.data.selection import drop_items
from efficare.data.stays import Stays
from efficare.evaluation.baselines.windows import WindowFeaturizer
from efficare.evaluation.predictions import Predictions
from efficare.models.feature_selection import MAX_SLOTS, compute_association_scores, select_tokens
from efficare.tasks.base import Samples, Task
from efficare.tasks.metrics import find_best_threshold
from efficare.tasks.types import Binary, Multiclass, Regression, RemainingStay
from efficare.tasks.types.regression import HUBER_DELTA
from efficare.tasks.types.remaining_stay import CLASS_HOURS, LENGTH_CLASS_COUNT, compute_kappa_gains, to_length_class
from efficare.utils.errors import require

LOGISTIC_STRENGTHS = (1e-4, 1e-3, 3e-3, 1e-2, 1e-1)
STANDARDIZATION_CHUNK_ROWS = 1000
TREE_PARAMETER_GRID = [{"num_leaves": count, "min_data_in_leaf": size} for count in (7, 31) for size in (20, 100)]
# Above this example count a fit takes minutes and small leaves do not help, so only one configuration is fitted.
MAX_GRID_SEARCH_EXAMPLES = 150_000
LARGE_DATA_TREE_PARAMETERS = {"num_leaves": 49, "min_data_in_leaf": 300, "lambda_l2": 50}
Predictor = Callable[[np.ndarray], np.ndarray]
"""A function from features to class probabilities (samples × classes), or to one value per sample."""
LossFunction = Callable[[Predictor], float]


class Examples(NamedTuple):
    features: np.ndarray
    label: np.ndarray
    weight: np.ndarray
    """The relative number of the task's samples that each example represents."""
    soft_labels: np.ndarray | None = None
    """The default model's training labels for a binary task, which boosting also uses."""

    @property
    def boosting_label(self) -> np.ndarray:
        return self.label if self.soft_labels is None else self.soft_labels


def fit_linear_model(
    training: Examples, validation: Examples, class_count: int | None, seed: int, compute_loss: LossFunction
) -> Predictor:
    """Fit a logistic regression, or a ridge regression if `class_count` is None.

    The regularization is weakened until the validation loss rises, since the weakest fits are also the slowest.
    """
    # Whole-matrix temporaries would take several times the memory of the features.
    chunks = list(gen_batches(len(training.features), STANDARDIZATION_CHUNK_ROWS))
    scaler = StandardScaler()
    with np.errstate(invalid="ignore", divide="ignore"):
        for rows in chunks:
            scaler.partial_fit(training.features[rows])

    def standardize(features: np.ndarray) -> np.ndarray:
        return np.nan_to_num(scaler.transform(features), copy=False).clip(-5, 5)

    inputs = np.empty_like(training.features)
    for rows in chunks:
        inputs[rows] = standardize(training.features[rows])

    def fit_with_strength(strength: float) -> Predictor:
        if class_count is None:
            predict = Ridge(1 / strength).fit(inputs, training.label, training.weight).predict
        else:
            thread_limit = get_scipy_thread_pools().limit(limits=1)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), thread_limit:
                # Scaling the weights equals setting C, which scikit-learn 1.10 deprecates.
                model = LogisticRegression(max_iter=300).fit(inputs, training.label, strength * training.weight)
            predict = model.predict_proba
        return lambda features: predict(standardize(features))

    candidates = map(fit_with_strength, LOGISTIC_STRENGTHS)
    best_loss = compute_loss(best := next(candidates))
    for candidate in candidates:
        if (loss := compute_loss(candidate)) > best_loss:
            break
        best, best_loss = candidate, loss
    return best


@cache
def get_scipy_thread_pools() -> ThreadpoolController:
    """Return SciPy's copy of OpenBLAS. In L-BFGS its idle threads spin, and slow NumPy's severalfold."""
    controller = ThreadpoolController()
    return controller.select(
        filepath=[pool["filepath"] for pool in controller.info() if "scipy.libs" in pool["filepath"]]
    )


def fit_boosted_trees(
    training: Examples, validation: Examples, class_count: int | None, seed: int, compute_loss: LossFunction
) -> Predictor:
    import lightgbm

    parameters: dict[str, Any] = {"learning_rate": 0.03, "feature_fraction": 0.2, "lambda_l2": 10, "max_bin": 63}
    if class_count is None:
        parameters |= {"objective": "huber", "alpha": HUBER_DELTA}
    elif class_count == 2:
        parameters |= {"objective": "cross_entropy"}
    else:
        parameters |= {"objective": "multiclass", "num_class": class_count, "learning_rate": 0.1}
    parameters |= {"bagging_fraction": 0.8, "bagging_freq": 1, "early_stopping_round": 50, "feature_pre_filter": False}
    parameters |= {"seed": seed, "deterministic": True, "force_col_wise": True, "verbose": -1}
    train_set = lightgbm.Dataset(training.features, training.boosting_label, weight=training.weight, params=parameters)
    valid_set = train_set.create_valid(validation.features, validation.boosting_label, weight=validation.weight)

    def fit_with_parameters(tree_parameters: dict[str, int]) -> Predictor:
        model = lightgbm.train(parameters | tree_parameters, train_set, 3000, [valid_set])

        def classify(features: np.ndarray) -> np.ndarray:
            probabilities = np.asarray(model.predict(features))
            return np.stack([1 - probabilities, probabilities], axis=1) if class_count == 2 else probabilities

        return classify

    is_large = len(training.label) > MAX_GRID_SEARCH_EXAMPLES
    grid = [LARGE_DATA_TREE_PARAMETERS] if is_large else TREE_PARAMETER_GRID
    return min(map(fit_with_parameters, grid), key=compute_loss)


LEARNERS = {"logistic": fit_linear_model, "boosting": fit_boosted_trees}


def tune_regressor(learner: str, training: Examples, validation: Examples, seed: int) -> Predictor:
    """Return the candidate with the lowest squared error on the validation split."""

    def compute_loss(regress: Predictor) -> float:
        return float(validation.weight @ (regress(validation.features) - validation.label) ** 2)

    return LEARNERS[learner](training, validation, None, seed, compute_loss)


def tune_classifier(learner: str, training: Examples, validation: Examples, class_count: int, seed: int) -> Predictor:
    """Return the candidate with the lowest validation log-loss. Classes absent from training get probability 0."""
    present_classes, label = np.unique(training.label.astype(int), return_inverse=True)
    is_known = np.isin(validation.label, present_classes)
    training = training._replace(label=label)
    validation = Examples._make(None if column is None else column[is_known] for column in validation)
    validation = validation._replace(label=np.searchsorted(present_classes, validation.label))

    def compute_loss(classify: Predictor) -> float:
        probability = classify(validation.features)[np.arange(len(validation.label)), validation.label]
        return -float(validation.weight @ np.log(probability.clip(1e-12)))

    best = None
    if len(present_classes) > 1 and is_known.any():
        best = LEARNERS[learner](training, validation, len(present_classes), seed, compute_loss)
    prior = np.bincount(label, training.weight) / training.weight.sum()

    def classify(features: np.ndarray) -> np.ndarray:
        probabilities = np.zeros((len(features), class_count))
        probabilities[:, present_classes] = best(features) if best else prior
        return probabilities

    return classify


BASELINE_TITLES = {"logistic": "Logistic regression", "boosting": "Gradient boosting"}
# Samples are subsampled, since adjacent hours have nearly equal features and all of them would not fit in memory.
MAX_EXAMPLES = {"train": 100_000, "val": 30_000}
# Boosting benefits from more examples, so its limit is multiplied when few enough tokens are summarized to fit.
BOOSTING_EXAMPLE_MULTIPLIER = 3
MAX_TOKENS_FOR_MULTIPLIER = 64


class Baselines:
    def __init__(self, dataset: Dataset, task: Task, exclude: Sequence[str] = ()) -> None:
        self.dataset = dataset
        self.task = task
        self.vocabulary = drop_items(dataset.read_vocabulary(), exclude)
        association_scores = compute_association_scores(dataset, self.vocabulary, [task])
        self.windows = WindowFeaturizer(self.vocabulary, select_tokens(self.vocabulary, association_scores, MAX_SLOTS))
        self.example_cache: dict[tuple[str, int], Examples] = {}

    def iter_features(self, stays: Stays, samples: Samples) -> Iterator[np.ndarray]:
        """Yield the feature matrix one row group at a time, in the order of `samples`."""
        offsets = np.searchsorted(samples.stay_index, np.arange(len(stays) + 1))

        def compute_features(group_stays: Stays, events: Sequence[EncodedEvents]) -> list[np.ndarray]:
            stay_indices = np.searchsorted(stays.stay, group_stays.stay)
            hours = (samples.hour[offsets[stay] : offsets[stay + 1]] for stay in stay_indices)
            stay_arguments = zip(events, group_stays.age, group_stays.female, hours, strict=True)
            return [self.windows.compute_features(*arguments) for arguments in stay_arguments if len(arguments[-1])]

        groups = map_stays(self.dataset, self.vocabulary, stays, compute_features)
        return (np.concatenate(rows) for rows in groups if rows)

    def get_examples(self, split: str, learner: str) -> Examples:
        stays = self.dataset.get_stay_arrays(split)
        samples = self.task.get_samples(stays)
        sample_count = len(samples.hour)
        require(sample_count, f"a baseline needs {split} samples of {self.task.name}, and {self.dataset.path} has none")
        fits_in_memory = learner == "boosting" and self.windows.width <= MAX_TOKENS_FOR_MULTIPLIER
        max_count = min(sample_count, MAX_EXAMPLES[split] * (BOOSTING_EXAMPLE_MULTIPLIER if fits_in_memory else 1))
        if (split, max_count) not in self.example_cache:
            self.example_cache[split, max_count] = self.sample_examples(stays, samples, max_count)
        return self.example_cache[split, max_count]

    def sample_examples(self, stays: Stays, samples: Samples, max_count: int) -> Examples:
        """Subsample to about `max_count` examples, oversampling rare positives, with inverse-probability weights."""
        sample_count = len(samples.hour)
        probability = np.full(sample_count, max_count / sample_count)
        is_binary = isinstance(self.task.kind, Binary)
        soft_labels = self.task.get_training_task().get_samples(stays).label if is_binary else None
        if soft_labels is not None and soft_labels.any():
            probability[soft_labels > 0] = np.clip(max_count / 4 / np.count_nonzero(soft_labels), probability[0], 1)
        is_selected = np.random.default_rng(0).random(sample_count) < probability
        samples = samples.take(is_selected)
        weight = 1 / probability[is_selected]
        features = np.concatenate(list(self.iter_features(stays, samples)))
        soft_labels = None if soft_labels is None else soft_labels[is_selected]
        return Examples(features, samples.label, weight / weight.mean(), soft_labels)

    def fit(self, learner: str, seed: int) -> Predictor:
        """Return a fitted function from features to predictions in the task type's representation."""
        kind = self.task.kind
        training = self.get_examples("train", learner)
        validation = self.get_examples("val", learner)

        def relabel_splits(relabel: Callable[[np.ndarray], np.ndarray]) -> tuple[Examples, Examples]:
            relabelled_training = training._replace(label=relabel(training.label))
            return relabelled_training, validation._replace(label=relabel(validation.label))

        if isinstance(kind, Regression):
            regress = tune_regressor(learner, *relabel_splits(lambda label: (label - kind.centre) / kind.spread), seed)
            return lambda features: kind.centre + kind.spread * regress(features)
        if isinstance(kind, Multiclass):
            return tune_classifier(learner, training, validation, kind.output_count, seed)
        if isinstance(kind, RemainingStay):
            classify = tune_classifier(learner, *relabel_splits(to_length_class), LENGTH_CLASS_COUNT, seed)
            gains = compute_kappa_gains(to_length_class(training.label))
            return lambda features: predict_hours_and_class(classify(features), gains)
        if isinstance(kind, Binary):
            classify = tune_classifier(learner, training, validation, 2, seed)
            return lambda features: classify(features)[:, 1]
        columns = (relabel_splits(partial(np.take, indices=column, axis=1)) for column in range(kind.output_count))
        classifiers = [tune_classifier(learner, *examples, 2, seed) for examples in columns]
        return lambda features: np.stack([classify(features)[:, 1] for classify in classifiers], axis=1)

    def predict(self, learner: str, stays: Stays, seed: int = 0) -> Predictions:
        predictor = self.fit(learner, seed)

        def predict_on(stays: Stays) -> Predictions:
            samples = self.task.get_samples(stays)
            empty = predictor(self.get_examples("val", learner).features[:1])[:0]
            prediction = np.concatenate([empty, *map(predictor, self.iter_features(stays, samples))])
            return Predictions(**vars(samples), prediction=prediction)

        if not self.task.has_utility:
            return predict_on(stays)
        validation_stays = self.dataset.get_stay_arrays("val")
        validation = predict_on(validation_stays)
        gains = self.task.compute_alarm_gains(validation_stays, validation)
        threshold = find_best_threshold(gains, validation.prediction)
        return predict_on(stays).with_alarms(self.task, stays, threshold)


def predict_hours_and_class(probabilities: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the hours of the median class and the class with the highest expected kappa gain, as samples × 2."""
    median = (probabilities.cumsum(axis=1) >= 0.5).argmax(axis=1)
    return np.stack([CLASS_HOURS[median], (probabilities @ gains).argmax(axis=1)], axis=1)
