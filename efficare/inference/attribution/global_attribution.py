"""Attributions aggregated over many stays. No result names a token that occurs in fewer than five patients."""

import difflib
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import collate_stays
from efficare.data.encoded import EncodedEvents
from efficare.data.privacy import is_reportable
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.inference.context import InferenceContext
from efficare.models.default import DefaultModel
from efficare.models.heads import find_targets
from efficare.models.kernels.pool import POOLINGS, pool_events_numba
from efficare.models.paper import PaperModel
from efficare.utils.errors import InputError

POOLING_NAMES = ("max", "mean", "sum")
LEVEL_OF_BIN = np.repeat(["low", "usual", "high"], [3, 6, 3])
TOKENS_PER_FILTER = 3
RELEVANCE_COLUMNS = ["task", "source", "in_the_hour", "over_hours", "raising", "lowering"]


def format_findings(attributions: pd.DataFrame, vocabulary: Vocabulary) -> pd.Series:
    """Label each attribution row with its token and value level, such as `Lactate, high`, for grouping."""
    token_name = pd.Series(vocabulary.display_names).reindex(attributions.token).to_numpy()
    level = pd.Series(LEVEL_OF_BIN).radd(", ").reindex(attributions.bin).fillna("").to_numpy()
    return pd.Series(token_name, attributions.index) + level


def compute_top_tokens(attributions: pd.DataFrame, stays: pa.Table, vocabulary: Vocabulary) -> pd.DataFrame:
    """Rank tokens by descending mean attribution (the paper's Table 3). Numbers are grouped as low, usual or high."""
    attributions = attributions.dropna(subset="token")  # demographics
    patient = attributions.stay_id.map(pd.Series(stays["patient_id"].to_numpy(), stays["stay_id"].to_numpy()))
    rows = attributions.assign(finding=format_findings(attributions, vocabulary), patient=patient)
    table = rows.groupby(["source", "finding"], as_index=False).agg(
        mean_attribution=("attribution", "mean"),
        total_attribution=("attribution", "sum"),
        events=("attribution", "size"),
        patients=("patient", "nunique"),
    )
    return table[is_reportable(table.patients)].sort_values("mean_attribution", ascending=False, ignore_index=True)


def compute_filter_activations(context: InferenceContext) -> pd.DataFrame:
    """Return the tokens that set each filter's hourly maximum (the paper's Figure 3). An inactive filter has none."""
    layer = context.bundle.network.events.cpu()
    vocabulary = context.bundle.vocabulary

    def compute_activations(stays: Stays, events: Sequence[EncodedEvents]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = collate_stays(stays, events, vocabulary, stays.bucket_counts)
        tables = layer.build_tables(batch, "numba")
        tokens = tables.token.detach().requires_grad_()
        maximum = pool_events_numba(tables._replace(token=tokens), batch)[::POOLINGS]
        # Max pooling routes the gradient to the argmax token, so backpropagating the maxima sums them per token.
        return batch.tokens, torch.autograd.grad(maximum, tokens, maximum.detach())[0]

    total = np.zeros((len(vocabulary), layer.channels))
    for tokens, activations in context.map(compute_activations):
        total[tokens.numpy()] += activations[:, : layer.channels].numpy()
    rows = []
    for (source_index, source), channel in product(enumerate(vocabulary.sources), range(layer.channels)):
        token_totals = total[:, channel] * (vocabulary.source == source_index)
        activation = token_totals.sum()
        top_tokens = [token for token in np.argsort(-token_totals)[:TOKENS_PER_FILTER] if token_totals[token] > 0]
        fractions = token_totals[top_tokens] / activation
        rows.append((source, channel, activation, vocabulary.display_names[top_tokens].tolist(), fractions.tolist()))
    return pd.DataFrame(rows, columns=["source", "filter", "activation", "tokens", "shares"])


def compute_relevance(context: InferenceContext) -> pd.DataFrame:
    """Return feature × weight, summed by source and pooling and averaged over samples (the paper's Figure 4).

    The default model's heads are nonlinear, so each product is scaled by the output's gradient at that sample, and
    the running statistics of its feature slots are reported as well. For other models the table is empty.
    """
    bundle = context.bundle
    network = context.bundle.network.cpu()
    if isinstance(network, DefaultModel):
        weights = [network.pooled.weight, network.slot_weight]
    elif isinstance(network, PaperModel):
        weights = [network.heads.weight]
    else:
        return pd.DataFrame(columns=RELEVANCE_COLUMNS)
    features = network.config.slot_features if isinstance(network, DefaultModel) else ()
    sources = bundle.vocabulary.sources
    detached_weights = [weight.detach() for weight in weights]
    tasks = context.get_labelled_tasks()

    def compute_products(stays: Stays, events: Sequence[EncodedEvents]) -> dict[str, list[torch.Tensor]]:
        batch = collate_stays(stays, events, bundle.vocabulary, stays.bucket_counts)
        targets = find_targets(tasks, stays, batch.stay_offsets)
        outputs = network(batch, bundle.heads.compute_output_counts(targets, len(batch.hour)))
        products = {}
        for task, _, row in targets:
            output_sum = outputs[row, bundle.heads.get_columns(task)][:, : len(task.columns)].mean(dim=1).sum()
            gradients = torch.autograd.grad(output_sum, weights, retain_graph=True, materialize_grads=True)
            products[task.name] = list(map(torch.mul, gradients, detached_weights, strict=True))
        return products

    totals = {task: [0 * weight for weight in detached_weights] for task in tasks}
    for part in context.map(compute_products):
        totals = {task: list(map(torch.add, totals[task], part[task.name], strict=True)) for task in totals}
    rows = []
    for task, (pools, *slots) in totals.items():
        pools = pools.sum(0, keepdim=True) if isinstance(network, DefaultModel) else pools[:, : network.events.width]
        pools = pools.reshape(len(pools), POOLINGS, len(sources), POOLINGS, -1)
        groups = {}
        for source, hour_pooling, stay_pooling in product(range(len(sources)), range(POOLINGS), range(POOLINGS)):
            group_key = (sources[source], POOLING_NAMES[hour_pooling], POOLING_NAMES[stay_pooling])
            groups[group_key] = pools[:, stay_pooling, source, hour_pooling]
        slot_source = bundle.vocabulary.source[list(network.config.slot_tokens)]
        for source, (feature, name) in product(np.unique(slot_source), enumerate(features)):
            groups[sources[source], "running statistics", name] = slots[0][:, feature, slot_source == source].sum(dim=0)
        sample_count = max(1, len(task.get_samples(context.stays).hour))
        for group_key, values in groups.items():
            positive_sum, negative_sum = float(values.clamp(min=0).sum()), float(values.clamp(max=0).sum())
            rows.append((task.name, *group_key, positive_sum / sample_count, negative_sum / sample_count))
    return pd.DataFrame(rows, columns=RELEVANCE_COLUMNS)


def find_nearest_tokens(bundle: Bundle, query: str, count: int = 10) -> pd.DataFrame:
    """Return the tokens with the highest cosine similarity to `query`, such as `Heart Rhythm: Asystole`."""
    token_names = bundle.vocabulary.display_names
    lowered = [token_name.lower() for token_name in token_names]
    candidates = lowered if query.lower() in lowered else bundle.vocabulary.words
    if query.lower() not in candidates:
        hints = "; ".join(difflib.get_close_matches(query, token_names.tolist(), cutoff=0))
        raise InputError(f"the token is not in the model's vocabulary; the closest are: {hints}")
    unit_vectors = torch.nn.functional.normalize(bundle.network.events.vectors.cpu())
    token = candidates.index(query.lower())
    table = pd.DataFrame({"token": token_names, "similarity": (unit_vectors @ unit_vectors[token]).numpy()})
    others = table[table.token != token_names[token]].drop_duplicates("token")
    return others.nlargest(count, "similarity").reset_index(drop=True)
