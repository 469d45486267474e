import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import softmax
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

from keras_sbn import MixtureNormalization

to_numpy = ops.convert_to_numpy
EPSILON = 1e-3


def e_step(points, mean, variance, priors):
    densities = norm.logpdf(points[:, None], mean, np.sqrt(variance + EPSILON)).sum(2)
    return softmax(densities + np.log(priors), axis=1)


def m_step(points, posterior):
    weights = (posterior + 1 / len(points)).T
    mean = np.array([np.average(points, 0, w) for w in weights])
    variance = np.array(
        [np.average((points - m) ** 2, 0, w) for m, w in zip(mean, weights, strict=True)]
    )
    return mean, variance, weights.sum(1) / weights.sum()


def fitted_posterior(points, mean, variance, priors, steps):
    # The first E-step sees the batch in the moving mixture's own location and scale.
    centre = priors @ mean
    spread = priors @ (variance + mean**2) - centre**2
    z = (points - points.mean(0)) / np.sqrt(points.var(0) + EPSILON)
    posterior = e_step(centre + z * np.sqrt(spread + EPSILON), mean, variance, priors)
    for _ in range(steps - 1):
        posterior = e_step(points, *m_step(points, posterior))
    return posterior


def equation_4(points, posterior, mean, variance, priors):
    return sum(
        posterior[:, [k]] / np.sqrt(priors[k]) * (points - mean[k]) / np.sqrt(variance[k] + EPSILON)
        for k in range(len(priors))
    )


def random_layer(shape, rng, **options):
    layer = MixtureNormalization(3, momentum=0.9, **options)
    layer.build(shape)
    gamma, beta, mean, log_variance = (rng.normal(size=w.shape) for w in layer.weights[:4])
    layer.set_weights([gamma, beta, mean, np.exp(log_variance), np.array([0.5, 0.3, 0.2])])
    return layer


def three_clusters(rng, rows=3000):
    centres = np.array([[-3.0, 0.0], [3.0, 1.0], [0.0, 5.0]])
    ids = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return (centres[ids] + rng.normal(size=(rows, 2)) * [1.0, 0.7]).astype("float32")


@pytest.mark.parametrize(
    ("shape", "steps"), [((36, 4), 1), ((6, 3, 2, 4), 2), ((6, 3, 2, 4), 3), ((6, 3, 2, 4), 0)]
)
def test_matches_numpy(shape, steps):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, shape).astype("float32")
    layer = random_layer(shape, rng, em_steps=steps or 1)
    gamma, beta, *moving = (w.astype("float64") for w in layer.get_weights())
    points = x.reshape(-1, 4).astype("float64")
    if steps:
        posterior = fitted_posterior(points, *moving, steps)
        mixture = m_step(points, posterior)
    else:  # inference
        posterior, mixture = e_step(points, *moving), moving

    y = to_numpy(layer(x, training=steps > 0))
    expected = gamma * equation_4(points, posterior, *mixture) + beta
    np.testing.assert_allclose(y, expected.reshape(shape), rtol=1e-4, atol=1e-4)
    for got, old, new in zip(layer.get_weights()[2:], moving, mixture, strict=True):
        np.testing.assert_allclose(got, 0.9 * old + 0.1 * new, rtol=1e-4, atol=1e-5)


def test_gradients_pass_through_the_moments_and_not_the_posterior():
    rng = np.random.default_rng(1)
    x, target = rng.normal(size=(2, 36, 4)).astype("float32")
    dense = keras.layers.Dense(4, use_bias=False)
    model = keras.Sequential([keras.Input((4,)), dense, random_layer(x.shape, rng)])
    kernel, gamma, beta, *moving = (w.astype("float64") for w in model.get_weights())
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(x, target)
    posterior = fitted_posterior(x @ kernel, *moving, 2)

    def loss(change):
        points = x @ (kernel + change)
        y = gamma * equation_4(points, posterior, *m_step(points, posterior)) + beta
        return np.mean((y - target) ** 2)

    direction = rng.normal(size=kernel.shape)
    slope = (loss(1e-6 * direction) - loss(-1e-6 * direction)) / 2e-6
    assert np.sum((kernel - to_numpy(dense.kernel)) * direction) == pytest.approx(slope, rel=2e-3)


@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_finds_the_mixture_that_scikit_learn_finds(offset):
    x = three_clusters(np.random.default_rng(2))
    layer = MixtureNormalization(3, momentum=0.0, em_steps=5)
    for _ in range(8):
        layer(x + np.float32(offset), training=True)
    mean, variance, priors = layer.get_weights()[2:]
    gmm = GaussianMixture(3, covariance_type="diag", random_state=0).fit(x)
    ours, theirs = np.argsort(priors), np.argsort(gmm.weights_)
    np.testing.assert_allclose(priors[ours], gmm.weights_[theirs], atol=0.005)
    np.testing.assert_allclose(mean[ours] - offset, gmm.means_[theirs], atol=0.03)
    np.testing.assert_allclose(variance[ours], gmm.covariances_[theirs], atol=0.06)


def test_a_component_without_points_becomes_the_batch_with_the_weight_of_one_point():
    x = np.random.default_rng(3).normal(size=(36, 4)).astype("float32")
    layer = MixtureNormalization(3, momentum=0.0, em_steps=1)
    layer.build(x.shape)
    layer.moving_priors.assign([0.5, 0.5, 1e-30])
    assert np.abs(to_numpy(layer(x, training=True))).max() < 10
    mean, variance, priors = layer.get_weights()[2:]
    np.testing.assert_allclose(mean[2], x.mean(0), atol=1e-5)
    np.testing.assert_allclose(variance[2], x.var(0), atol=1e-5)
    assert priors[2] == pytest.approx(1 / 39)


def test_em_steps_must_be_positive():
    with pytest.raises(ValueError, match=r"`em_steps` must be a positive integer.*em_steps=0"):
        MixtureNormalization(2, em_steps=0)
