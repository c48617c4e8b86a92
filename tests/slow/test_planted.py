from tests.support.planted_signals import compute_signal_aurocs


def test_model_learns_each_planted_signal_with_default_embeddings(spark, tmp_path):
    scores = compute_signal_aurocs(tmp_path)
    assert (scores.signal > 0.6).all()
    # Stays with the same signal are ranked at random, which changes the AUROC by about ±0.02.
    assert (scores.model > scores.signal - 0.04).all(), scores
    assert (scores.found > 0.97).all(), scores
