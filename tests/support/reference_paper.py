"""Reference implementation of the paper's model, by event and by hour. It shares only weights with the product."""

import math

import torch

from efficare.data.bins import BIN_COUNT
from efficare.models.paper import PaperModel


def pool_rows(rows, over_hours=False):
    total = rows.sum(0)
    maximum = rows.cummax(0).values[-1] if over_hours else rows.amax(0)
    return torch.cat([maximum, total / len(rows), total / torch.sqrt(total.abs() + 0.01)])


def encode_reference_demographics(vocabulary, events, t, age, female):
    demographics = [(age - 65) / 20, 1, female, 1]
    for role, (mean, std) in enumerate([(80, 25), (170, 12)]):
        charted = events.value[(events.token >= 0) & (events.hour <= t) & (vocabulary.role[events.token] == role)]
        demographics += [(charted[-1] - mean) / std, 1] if len(charted) else [0, 0]
    return torch.tensor(demographics, dtype=torch.float32)


def compute_paper_reference(model, vocabulary, events, hours, age, female, embeddings=None, demographics=None):
    """Return (hours, 38) outputs. `embeddings` and `demographics`, if given, override the computed inputs."""
    layer = model.events
    hourly = []
    outputs = []
    embeddings = compute_event_embeddings(model, events) if embeddings is None else embeddings
    is_known = events.token >= 0
    for t in range(hours):
        pools = []
        for source in range(len(vocabulary.sources)):
            source_embeddings = embeddings[is_known & (events.hour == t) & (vocabulary.source[events.token] == source)]
            activations = (source_embeddings @ layer.weight[source] + layer.bias[source]).relu()
            pools.append(pool_rows(activations) if len(source_embeddings) else torch.zeros(150))
        hourly.append(torch.cat(pools))
        encoded_demographics = model.demographics(
            encode_reference_demographics(vocabulary, events, t, age, female) if demographics is None else demographics
        )
        outputs.append(model.heads(torch.cat([pool_rows(torch.stack(hourly), over_hours=True), encoded_demographics])))
    return torch.stack(outputs)


def compute_event_embeddings(model, events):
    rows = [torch.zeros(0, 114)]
    for hour, token, value_bin in zip(events.hour, events.token, events.bin, strict=True):
        one_hot = [float(value_bin == bin_index) for bin_index in range(BIN_COUNT)]
        bin_and_time = torch.tensor([*one_hot, math.log(hour + 1), math.exp(hour / 1000) - 1])
        rows.append(torch.cat([model.events.vectors[token], bin_and_time])[None])
    return torch.cat(rows)


class LeakyModel(PaperModel):
    """The model as published: the mean over hours divides by the total stay length, which leaks the future."""

    def forward(self, batch, output_counts, backend=None):
        hourly = self.events.pool_hourly(batch, "numba")[..., :50].transpose(0, 1).flatten(1)
        pools = [torch.zeros(0, 1350)]
        for stay in hourly.split((batch.stay_offsets[1:] - batch.stay_offsets[:-1]).tolist()):
            total = stay.cumsum(0)
            pools.append(torch.cat([stay.cummax(0).values, total / len(stay), total / (total + 0.01).sqrt()], dim=1))
        demographics = self.demographics(batch.demographics)[batch.demographics_index]
        return self.heads(torch.cat([torch.cat(pools), demographics], dim=1))


def assert_same_outputs_and_gradients(model, actual, expected, mask=1):
    torch.testing.assert_close(actual * mask, expected * mask, atol=1e-4, rtol=1e-4)
    direction = torch.randn(expected.shape) * mask
    gradients = [
        torch.autograd.grad((outputs * direction).sum(), list(model.parameters()), materialize_grads=True)
        for outputs in (actual, expected)
    ]
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        torch.testing.assert_close(
            actual_gradient,
            expected_gradient,
            atol=2e-4 * max([1, *expected_gradient.abs().flatten().tolist()]),
            rtol=1e-3,
        )
