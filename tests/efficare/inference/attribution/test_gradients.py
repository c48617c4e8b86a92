from dataclasses import replace

import numpy as np
import pytest

from efficare.artifacts.bundle import Bundle
from efficare.artifacts.calibration import Calibration
from efficare.data.collate import encode_demographics
from efficare.data.rules import EventRules
from efficare.inference.attribution import gradients
from efficare.inference.attribution.gradients import AttributionTarget, Explainer, select_target
from efficare.models.registry import MODELS
from efficare.tasks.builtin import MORTALITY, TASKS
from efficare.utils import console
from efficare.utils.errors import InputError
from tests.support.reference_attribution import QuadraticPathIntegratedGradients
from tests.support.reference_default import compute_default_embeddings, compute_default_reference
from tests.support.reference_paper import (
    compute_event_embeddings,
    compute_paper_reference,
    encode_reference_demographics,
)
from tests.support.stays import make_tiny_network, make_tiny_slots, make_tiny_stays, make_tiny_vocabulary

HOUR = 6


def make_tiny_bundle(preset):
    calibration = Calibration([2.0] * 38, [-1.0] * 38)
    return Bundle(make_tiny_network(preset), make_tiny_vocabulary(), list(TASKS), calibration, {}, EventRules())


def test_gate_attributions_match_captum_on_reference_model_embeddings(preset, monkeypatch):
    monkeypatch.setitem(MODELS, preset, replace(MODELS[preset], integration_steps=(24,)))
    bundle = make_tiny_bundle(preset)
    stays, (events,) = make_tiny_stays([9], events_per_hour=3)
    model = bundle.network
    vocabulary = bundle.vocabulary
    explanation = Explainer(bundle, AttributionTarget(MORTALITY)).explain(
        encode_demographics(stays.age, stays.female)[0], events, HOUR
    )

    def compute_reference_logit(embeddings, demographics):
        if preset == "paper":
            return compute_paper_reference(model, vocabulary, events, HOUR, 0, 0, embeddings, demographics)[-1, 12]
        return compute_default_reference(
            model, vocabulary, make_tiny_slots(), events, HOUR - 1, 0, 0, embeddings, demographics
        )[12]

    embeddings = (
        compute_event_embeddings(model, events)
        if preset == "paper"
        else compute_default_embeddings(model, vocabulary, events)
    )
    inputs = (
        embeddings[None],
        encode_reference_demographics(vocabulary, events, HOUR - 1, stays.age[0], stays.female[0])[None],
    )

    integrated_gradients = QuadraticPathIntegratedGradients(
        lambda *path: 2 * compute_reference_logit(*(part[0].float() for part in path))[None] - 1
    )
    attributions = integrated_gradients.attribute(
        inputs, n_steps=24, method=gradients.INTEGRATION_METHOD, internal_batch_size=1
    )
    event_attributions, demographic_attributions = (part[0].detach().numpy() for part in attributions)
    expected = np.concatenate(
        [event_attributions.sum(axis=1)[explanation.event_indices], demographic_attributions.reshape(4, 2).sum(axis=1)]
    )
    actual = np.concatenate([explanation.event_attributions, explanation.demographic_attributions])
    # Duplicate events tie in max pooling, and rounding breaks the tie in the reference model, so compare their sums.
    event_columns = np.nan_to_num(np.stack(events.take(explanation.event_indices)[:4], axis=1))
    duplicate_group = np.concatenate([4 + np.unique(event_columns, axis=0, return_inverse=True)[1], np.arange(4)])
    assert np.abs(np.bincount(duplicate_group, actual - expected)).sum() < 0.001 * np.abs(expected).sum()
    assert not explanation._replace(logit=explanation.logit + 1).is_complete()


@pytest.mark.parametrize("select_events", [lambda events: events.hour < 0, lambda events: np.isnan(events.value)])
def test_attribution_is_complete_without_events_or_numeric_values(preset, select_events):
    stays, (events,) = make_tiny_stays([9])
    demographics = encode_demographics(stays.age, stays.female)[0]
    explanation = Explainer(make_tiny_bundle(preset), AttributionTarget(MORTALITY)).explain(
        demographics, events.take(select_events(events)), HOUR
    )
    assert explanation.is_complete()
    assert explanation.demographic_attributions.any()


def test_select_target_accepts_phenotype_number_or_name():
    bundle = make_tiny_bundle("paper")
    shock = select_target(bundle, "decompensation", "SHOCK")
    assert shock.column == "Shock"
    assert select_target(bundle, "phenotyping", "25").class_index == 24
    assert select_target(bundle, "phenotyping/shock").class_index == 24
    with pytest.raises(InputError, match="must name one of"):
        select_target(bundle, "phenotyping", "acute")


def test_progress_within_one_stay_is_logged_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr(gradients, "EVENT_BATCH_SIZE", 1)
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    stays, (events,) = make_tiny_stays([9])
    with console.track_progress("Explaining", 1) as advance:
        Explainer(make_tiny_bundle("default"), AttributionTarget(MORTALITY)).explain(
            encode_demographics(stays.age, stays.female)[0], events, HOUR, advance
        )
    assert "Explaining: 25%" in capsys.readouterr().err
