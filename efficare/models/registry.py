"""The model registry, which maps each preset name to a config class, a training recipe and attribution settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from efficare.models.recipe import Recipe
from efficare.tasks.base import TaskSpec, parse_spec_fields
from efficare.utils.config import convert_lists_to_tuples
from efficare.utils.errors import InputError, require
lazy from efficare.models.base import STORED_KEYS, ModelConfig
lazy from efficare.models.default import DefaultModelConfig
lazy from efficare.models.heads import Heads
lazy from efficare.models.paper import PaperModelConfig

DEFAULT_INTEGRATION_STEPS = (24, 72, 216, 648)
type ConfigTypeGetter = Callable[[], type[ModelConfig]]


@dataclass(frozen=True)
class ModelEntry:
    get_config_type: ConfigTypeGetter
    """A function, so that reading a recipe does not import PyTorch."""
    recipe: Recipe
    integration_steps: tuple[int, ...] = DEFAULT_INTEGRATION_STEPS
    """The step counts that integrated gradients tries in order, until the completeness error is within tolerance."""


MODELS: dict[str, ModelEntry] = {}


def register_model(
    name: str,
    config_type: type[ModelConfig],
    *,
    recipe: Recipe,
    integration_steps: Sequence[int] = DEFAULT_INTEGRATION_STEPS,
) -> None:
    """Register a model for `--preset NAME`, and set `config_type.preset` to `name`, which bundles store."""
    require(name not in MODELS, f"Model {name!r} is already registered; pass a different name")
    if other_name := next((name for name, entry in MODELS.items() if entry.get_config_type() is config_type), None):
        raise InputError(f"config_type={config_type.__name__} is already registered as {other_name!r}; pass a subclass")
    error_message = f"integration_steps={integration_steps} must contain one or more step counts, each at least 2"
    require(min(integration_steps, default=0) > 1, error_message)
    config_type.preset = name
    MODELS[name] = ModelEntry(lambda: config_type, recipe, tuple(integration_steps))


def get_model_entry(name: str) -> ModelEntry:
    """Return the entry of the preset `name`, or raise an InputError that lists the registered names."""
    require(name in MODELS, f"Preset {name!r} is not registered; the registered presets are: {', '.join(MODELS)}")
    return MODELS[name]


def deserialize_model_config(serialized: Mapping[str, Any]) -> ModelConfig:
    """Deserialize the output of `ModelConfig.to_dict`."""
    field_names = {key: name for name, key in STORED_KEYS.items()}
    hyperparameters = {field_names.get(key, key): value for key, value in convert_lists_to_tuples(serialized).items()}
    hyperparameters["heads"] = Heads([TaskSpec(**parse_spec_fields(task)) for task in serialized["heads"]])
    return get_model_entry(hyperparameters.pop("preset")).get_config_type()(**hyperparameters)


MODELS["default"] = ModelEntry(
    lambda: DefaultModelConfig,
    recipe=Recipe(
        batch_size_range=(64, 256),
        hours_weight=0.01,
        balance_classes=False,
        hour_dropout=0.0,
        event_dropout=0.0,  # Dropout would distort the gaps in charting, which are informative.
        adam_lr_multiplier=6,
        muon_lr_multiplier=60,
        weight_decay=0.25,
        ema_decay=0.995,
        subsamples_hours=True,
        caches_features=True,
        min_steps=100,
        shrink_to_training_rates=True,
        include_auroc_in_score=True,
    ),
)
MODELS["paper"] = ModelEntry(
    lambda: PaperModelConfig,
    recipe=Recipe(
        batch_size_range=(16, 16),
        hours_weight=0.1,
        balance_classes=True,
        hour_dropout=0.1,
        event_dropout=0.15,
        use_paper_weights=True,
        use_fast_embeddings=False,
        include_extra_sources=False,
    ),
    # The integration path is less smooth: with 24 steps, per-event attributions are off by about 25%, even when their
    # sum is correct.
    integration_steps=(216, 648),
)
