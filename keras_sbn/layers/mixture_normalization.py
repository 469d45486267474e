"""Mixture Normalization (Kalayeh and Shah), as the SBN paper describes it."""

from typing import Any

import keras
from keras import ops

from keras_sbn.arguments import check_count
from keras_sbn.layers.multimodal_normalization import MultimodalNormalization
from keras_sbn.ops import Tensor
from keras_sbn.ops.mixtures import (
    Mixture,
    fit_mixture,
    mix_standardized,
    moving_average,
    posterior,
    widened,
)


@keras.saving.register_keras_serializable(package="keras_sbn")
class MixtureNormalization(MultimodalNormalization):
    """Batch normalization over the components of a diagonal Gaussian mixture:

        z_k = (x - mean_k) / sqrt(variance_k + epsilon)
        y = gamma * (sum over k of p(k | x) / sqrt(prior_k) * z_k) + beta

    A point x is the channel vector at one position. Training fits the mixture to each batch by
    EM, with gradients through the means and variances but not through `p(k | x)`. Inference, and a
    frozen layer, use the moving averages of those mixtures. Work and memory are K times the input.

    The SBN paper leaves the fitting open, so this is a variant, and its results may differ from the
    authors'. Each component also gets one point's worth of the whole batch, so none is ever empty
    and `1 / sqrt(prior)` is bounded. That paper's weighted mean and variance divide by a sum over
    the components, which is 1; here they divide by the sum over the points.

    The weights are `gamma`, `beta`, `moving_mean`, `moving_variance` and `moving_priors`. They stay
    float32 under mixed precision. By default `gamma` starts at `1 / sqrt(K)`, which undoes the
    factor `1 / sqrt(prior)` on average.

    Args:
        num_components: The number of Gaussians, K. With 1 the layer is `BatchNormalization`.
        em_steps: The EM iterations on each batch. They start from the moving mixture, shifted and
            scaled to the batch's overall mean and variance, so that drift empties no component.
        **kwargs: `axis`, `momentum`, `epsilon`, `center`, `scale`, and the initializer, regularizer
            and constraint of `gamma` and `beta`, as in `BatchNormalization`; the rest go to
            `keras.layers.Layer`.

    Call arguments:
        inputs: A tensor of rank 2 or more. As in `BatchNormalization`, a NaN in a training batch
            reaches the statistics.
        training: Whether to use the batch's statistics, and update the moving ones.
        mask: Booleans with the shape of `inputs` without its channel axis, which must be the last.
            Positions that are False count in no statistic.

    Example:
        ```python
        import numpy as np

        from keras_sbn import MixtureNormalization

        layer = MixtureNormalization(num_components=2, momentum=0.9)
        y = layer(np.random.normal(size=(16, 5, 3)), training=True)
        assert np.isclose(layer.moving_priors.numpy().sum(), 1)
        ```

    Reference:
        - [Kalayeh and Shah, 2018](https://arxiv.org/abs/1806.02892)
        - [Faye, Azzag and Lebbah, 2024](https://arxiv.org/abs/2405.17027)
    """

    def __init__(self, num_components: int, *, em_steps: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_components = check_count("num_components", num_components)
        self.em_steps = check_count("em_steps", em_steps)
        self._first_gamma = self.num_components**-0.5

    def _build_components(self, channels: int) -> None:
        size = self.num_components
        normal = keras.initializers.RandomNormal(stddev=0.5)

        def scattered(shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
            # EM never separates components that start alike.
            means = normal(shape, dtype)
            return means - ops.mean(means, axis=0)

        self.moving_mean = self._add_state("moving_mean", (size, channels), scattered)
        self.moving_variance = self._add_state("moving_variance", (size, channels), "ones")
        self.moving_priors = self._add_state(
            "moving_priors", (size,), keras.initializers.Constant(1 / size)
        )

    def _standardize(self, x: Tensor, mask: Tensor | None, training: bool) -> Tensor:
        points = ops.reshape(x, (-1, x.shape[-1]))
        state = (self.moving_mean, self.moving_variance, self.moving_priors)
        mixture = moving = Mixture(*map(self._read, state))
        if training:
            present = ops.ones_like(x[..., :1])
            if mask is not None:
                present = present * ops.cast(mask, self._precision)
            mixture, weights, total = fit_mixture(
                points, ops.reshape(present, (-1, 1)), moving, self.em_steps, self.epsilon
            )
            rate = (1 - self.momentum) * ops.minimum(total, 1.0)
            for weight, old, new in zip(state, moving, mixture, strict=True):
                weight.assign(moving_average(old, new, rate))
        else:
            weights = posterior(points, widened(moving, self.epsilon))
        mean, variance, priors = widened(mixture, self.epsilon)
        y = mix_standardized(points, points, weights * ops.rsqrt(priors), mean, variance)
        return ops.reshape(y, (-1, *ops.shape(x)[1:]))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_components": self.num_components,
            "em_steps": self.em_steps,
        }
