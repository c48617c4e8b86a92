"""Reference implementation of the default model for one hour of one stay. It shares only weights with the product."""

import math

import numpy as np
import torch
from scipy.stats import norm

from tests.support.reference_paper import compute_event_embeddings, encode_reference_demographics, pool_rows

HALF_LIVES = torch.tensor([3, 12, 48, math.inf]).repeat_interleave(16)


def compute_default_embeddings(model, vocabulary, events):
    """Return the paper's 114 features per event, followed by a normal score and a presence indicator of 1."""
    scores = [
        np.interp(
            value, vocabulary.quantiles[token], norm.ppf(vocabulary.quantile_ranks[token].clip(0.003, 0.997)) / 2.75
        )
        for token, value in zip(events.token, events.value, strict=True)
    ]
    scores = torch.tensor(scores, dtype=torch.float32).nan_to_num()[:, None]
    return torch.cat([compute_event_embeddings(model, events), scores, torch.ones_like(scores)], dim=1)


def compute_slot_features(hour, score, presence, t):
    """Return the 19 features of one slot at hour `t`, in the model's feature order."""
    if not len(hour):
        return torch.zeros(19)
    hours = hour.unique()
    value, present = (
        torch.stack([part[hour == event_hour].mean() for event_hour in hours]) for part in (score, presence)
    )
    count = (hour == hours[:, None]).sum(1)
    change = value.diff(prepend=value[:1])
    age = t - hours[-1]
    gap = hours.diff(prepend=torch.zeros(1))[-1]

    def compute_decayed_mean(values, half_life):
        weight = count * 0.5 ** ((hours[-1] - hours) / half_life)
        return (weight * values).sum() / weight.sum()

    latest = value[-1]
    seen = presence.mean()
    log_count = presence.sum().log1p()
    return torch.stack(
        [
            *(latest, score.mean(), compute_decayed_mean(value, 12), 1.5 * latest**2 - 0.5 * seen),
            *(log_count / 6, present[-1] * 0.5 ** (age / 12) / 2, seen / 2, compute_decayed_mean(value, 3)),
            *(latest - value.amin(), value.amax() - latest, latest - value[0], 2 * change[-1]),
            *(2 * compute_decayed_mean(change.abs(), 12), (log_count - seen * math.log(t + 2)) / 3),
            (present * 0.5 ** ((t - hours) / 12)).sum() / 12,
            (present * 0.5 ** ((t - hours) / 3)).sum() / 4,
            *(present[-1] * 0.5 ** (age / 3) / 2, present[-1] * age.log1p() / 4, present[-1] * gap.log1p() / 4),
        ]
    )


def get_slot_values(vocabulary, token, events, embeddings, t):
    """Return a slot's hours, scores and presence indicators. A text token scores 1, other values of its item 0."""
    mask = (events.token >= 0) & (events.hour <= t)
    if vocabulary.is_numeric[token]:
        mask &= (events.token == token) & ~np.isnan(events.value)
        return torch.from_numpy(events.hour[mask]), *embeddings[mask, 114:].T
    mask &= vocabulary.items[events.token] == vocabulary.items[token]
    presence = embeddings[mask, 115]
    return torch.from_numpy(events.hour[mask]), presence * torch.from_numpy(events.token[mask] == token), presence


def compute_default_reference(
    model, vocabulary, tracked_token_ids, events, t, age, female, embeddings=None, demographics=None
):
    """Return the 38 outputs after bucket `t`."""
    embeddings = compute_default_embeddings(model, vocabulary, events) if embeddings is None else embeddings
    layer = model.events
    hourly = []
    for hour in range(t + 1):
        for source in range(3):
            source_embeddings = embeddings[
                (events.token >= 0) & (events.hour == hour) & (vocabulary.source[events.token] == source)
            ]
            activations = (source_embeddings[:, :114] @ layer.weight[source] + layer.bias[source]).relu()
            hourly.append(pool_rows(activations) if len(source_embeddings) else torch.zeros(192))
    weight = 0.5 ** (torch.arange(t, -1, -1)[:, None] / HALF_LIVES.repeat(9))
    decayed = torch.stack(hourly).view(t + 1, -1) * weight
    total = decayed.sum(0)
    pools = torch.cat([decayed.cummax(0).values[-1], total / weight.sum(0), total / (total + 0.01).sqrt()])

    slots = []
    for slot, token in enumerate(tracked_token_ids):
        features = compute_slot_features(*get_slot_values(vocabulary, token, events, embeddings, t), t)
        standardized = (features - 2 * features[6] * model.slot_centre[:, slot]) * model.slot_gain[:, slot]
        slots.append((model.slot_weight[:, :, slot] @ standardized * model.slot_scale[slot]).relu())
    encoded_demographics = (
        encode_reference_demographics(vocabulary, events, t, age, female) if demographics is None else demographics
    )
    hour_encoding = torch.tensor([math.log(t + 1) / 4, *(min(1, max(0, 3 * math.log2(t + 1) - k)) for k in range(24))])
    inputs = torch.cat(
        [torch.stack(slots).T.flatten(), model.pooled(pools) * 0.1, encoded_demographics * 2, hour_encoding]
    )
    hidden = torch.nn.functional.gelu(model.hidden(inputs))
    member_outputs = [
        weight @ part for weight, part in zip(model.heads.weight.chunk(8, 1), hidden.chunk(8), strict=True)
    ]
    outputs = torch.stack(member_outputs).mean(0) + model.heads.bias
    return torch.cat(
        [outputs[:1], 48 * outputs[1:2].exp(), outputs[2:12].softmax(0) @ model.class_gains, outputs[12:38]]
    )
