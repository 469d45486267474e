"""The paper's Eq. 4 and 7 to 11 in float64 NumPy, a context and a row at a time."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats


@dataclass
class Reference:
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    priors: np.ndarray
    seen: np.ndarray
    axis: int = -1
    momentum: float = 0.99
    epsilon: float = 1e-3
    prior_scaling: bool = True
    min_samples: int = 2

    @classmethod
    def of(cls, layer):
        def read(weight, default=None):
            return np.array(default if weight is None else weight.numpy(), "float64")

        return cls(
            read(layer.gamma, 1),
            read(layer.beta, 0),
            read(layer.moving_mean),
            read(layer.moving_variance),
            read(layer.priors),
            read(layer.samples_seen),
            layer.axis,
            layer.momentum,
            layer.epsilon,
            layer.prior_scaling,
            layer.min_samples,
        )

    def output(self, row, shares, mean, variance):
        y = np.zeros_like(row)
        for k in np.flatnonzero(shares):
            standard = (row - mean[k]) / np.sqrt(variance[k] + self.epsilon)
            if self.prior_scaling:
                standard = standard / np.sqrt(self.priors[k])
            y += shares[k] * standard * (self.gamma[k] if self.gamma.ndim == 2 else self.gamma)
        return y + (shares @ self.beta if self.beta.ndim == 2 else self.beta)

    def usable(self):
        return self.seen > 0 if (self.seen > 0).any() else np.ones(len(self.seen), bool)

    def posterior(self, values):
        logs = np.full(len(self.priors), -np.inf)
        for k in np.flatnonzero(self.usable()):
            density = stats.norm.logpdf(
                values, self.mean[k], np.sqrt(self.variance[k] + self.epsilon)
            )
            logs[k] = np.log(self.priors[k]) + density.sum()
        return special.softmax(logs)

    def __call__(self, x, context, training=False, mask=None, guess_from=None):
        """Returns the output and the next (mean, variance, seen). `mask` lacks the channel axis.

        `guess_from` is the x that posteriors are taken from, to hold them fixed in a derivative.
        """
        x = np.moveaxis(np.asarray(x, "float64"), self.axis, -1)
        rows = x.reshape(len(x), -1, x.shape[-1])
        guessed = rows if guess_from is None else np.moveaxis(guess_from, self.axis, -1)
        guessed = guessed.reshape(rows.shape)
        keep = np.ones(rows.shape[:2], bool) if mask is None else mask.reshape(rows.shape[:2])
        size = len(self.priors)
        context = np.full(len(x), -1) if context is None else np.asarray(context, "float64")
        soft = context.ndim == 2 and context.shape[1] > 1
        shares = context if soft else (context.reshape(-1, 1) == np.arange(size)).astype(float)

        mean, variance = self.mean.copy(), self.variance.copy()
        after = self.mean.copy(), self.variance.copy(), self.seen.copy()
        for k in range(size if training else 0):
            members = [
                n
                for n in range(len(x))
                if shares[n, k] and keep[n].any() and np.isfinite(rows[n][keep[n]]).all()
            ]
            if not members:
                continue
            values = np.concatenate([rows[n][keep[n]] for n in members])
            weights = np.concatenate([np.full(keep[n].sum(), shares[n, k]) for n in members])
            batch_mean = np.average(values, 0, weights)
            target = np.average((values - batch_mean) ** 2, 0, weights)
            total, count = shares[members, k].sum(), weights.sum()
            rate = (1 - self.momentum) * min(1, total)
            if self.momentum < 1:  # The paper has no faster start; this is docs/layer.md's.
                remembered = max(self.seen[k] / 3, 8) if self.seen[k] else 0
                rate = max(rate, total / (total + remembered))
            if count >= self.min_samples:
                mean[k], variance[k] = batch_mean, target
            if not self.seen[k]:
                target = target + self.variance[k] * min(self.momentum, 0.5**count)
            elif count < self.min_samples:
                target = target + (1 - rate / 2) * (batch_mean - self.mean[k]) ** 2
            after[0][k] += rate * (batch_mean - self.mean[k])
            after[1][k] += rate * (target - self.variance[k])
            after[2][k] += total

        y = np.empty_like(rows)
        for n, row in enumerate(rows):
            own = shares[n] if training else shares[n] * self.usable()
            rest = (shares[n] - own).sum() if shares[n].any() else 1
            if rest:
                mixed = own + rest * self.posterior(guessed[n][keep[n]])
                y[n] = self.output(row, mixed, self.mean, self.variance)
            else:
                y[n] = self.output(row, own, mean, variance)
        return np.moveaxis(y.reshape(x.shape), -1, self.axis), after
