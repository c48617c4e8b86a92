import pytest
import torch

from trainer.optim import orthogonalize_matrix


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_orthogonalization_normalizes_singular_values_and_preserves_singular_vectors(scale):
    left, _, right = torch.linalg.svd(torch.randn(32, 500, generator=torch.Generator().manual_seed(0)), False)
    values = left.T @ orthogonalize_matrix(left * torch.logspace(0, -2, 32) * scale @ right) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=0.01, rtol=0)
    assert ((values.diag() > 0.6) & (values.diag() < 1.25)).all()


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize_matrix(torch.zeros(4, 9)).any()
