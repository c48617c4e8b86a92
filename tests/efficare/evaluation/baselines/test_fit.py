import numpy as np

from efficare.evaluation.baselines.fit import Examples, fit_linear_model


def test_regularization_path_stops_after_the_lowest_validation_loss():
    features = np.random.default_rng(0).normal(size=(2500, 3)).astype(np.float32)
    examples = Examples(features, (features[:, 0] > 0).astype(int), np.ones(len(features)))
    candidates = []

    def compute_loss(candidate):
        candidates.append(candidate)
        return [3, 1, 2, 0, 0][len(candidates) - 1]

    best = fit_linear_model(examples, examples, 2, 0, compute_loss)
    assert (len(candidates), candidates.index(best)) == (3, 1)
    assert (best(features).argmax(axis=1) == examples.label).mean() > 0.95
