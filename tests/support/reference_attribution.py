"""Reference code for integrated gradients."""

from typing import Any

import numpy as np
from captum.attr import IntegratedGradients


class QuadraticPathIntegratedGradients(IntegratedGradients):
    """Integrated gradients at the product's path points, alpha². Captum's default spacing needs more steps."""

    def _attribute(self, *arguments: Any, **options: Any) -> Any:
        sizes, alphas = map(np.array, options.pop("step_sizes_and_alphas"))
        return super()._attribute(*arguments, step_sizes_and_alphas=(2 * alphas * sizes, alphas**2), **options)
