"""One layer call as each backend runs it in `fit` or `predict`, waited for to the end."""

from collections.abc import Callable
from typing import Any

import keras

Step = Callable[[], Any]


def layer_step(layer: keras.Layer, inputs: Any, upstream: Any, mode: str) -> Step:
    """With `upstream`, a training call and the gradients to x and the weights; else inference.

    `inputs` is x or `[x, context]`. Everything is an argument of the compiled function and
    everything computed is returned, so that a compiler can neither fold nor drop any of it.
    """
    layer(keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs))
    x, *rest = inputs if isinstance(inputs, list) else [inputs]
    make = {"jax": _jax_step, "torch": _torch_step}.get(mode, _tensorflow_step)
    return make(layer, x, rest, upstream, mode)


def _pack(x: Any, rest: list[Any]) -> Any:
    return [x, *rest] if rest else x


def _jax_step(layer: keras.Layer, x: Any, rest: list[Any], upstream: Any, mode: str) -> Step:
    import jax

    def run(weights: Any, state: Any, x: Any, rest: list[Any], upstream: Any) -> Any:
        def forward(weights: Any, x: Any) -> Any:
            y, after, losses = layer.stateless_call(
                weights, state, _pack(x, rest), training=upstream is not None, return_losses=True
            )
            return y, (after, losses)

        if upstream is None:
            return forward(weights, x)[0]
        y, backward, others = jax.vjp(forward, weights, x, has_aux=True)
        return y, others, backward(upstream)

    compiled = jax.jit(run)
    weights = [weight.value for weight in layer.trainable_variables]
    state = [weight.value for weight in layer.non_trainable_variables]
    return lambda: jax.block_until_ready(compiled(weights, state, x, rest, upstream))


def _tensorflow_step(layer: keras.Layer, x: Any, rest: list[Any], upstream: Any, mode: str) -> Step:
    import tensorflow as tf

    @tf.function(jit_compile=mode == "tf-xla")
    def run(x: Any, rest: list[Any], upstream: Any) -> Any:
        if upstream is None:
            return layer(_pack(x, rest), training=False)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(_pack(x, rest), training=True)
        weights = [weight.value for weight in layer.trainable_variables]
        return y, layer.losses, tape.gradient(y, [x, *weights], upstream)

    on_gpu = bool(tf.config.list_physical_devices("GPU"))

    def step() -> Any:
        result = run(x, rest, upstream)
        if on_gpu:
            tf.test.experimental.sync_devices()
        return result

    return step


def _torch_step(layer: keras.Layer, x: Any, rest: list[Any], upstream: Any, mode: str) -> Step:
    weights = [weight.value for weight in layer.trainable_variables]
    return torch_step(
        lambda x, training: layer(_pack(x, rest), training=training), x, weights, upstream
    )


def torch_step(
    forward: Callable[[Any, bool], Any], x: Any, weights: list[Any], upstream: Any
) -> Step:
    """The same for any torch function of `(x, training)`."""
    import torch

    x = x.detach().requires_grad_(upstream is not None)

    def step() -> Any:
        with torch.set_grad_enabled(upstream is not None):
            result = forward(x, upstream is not None)
        if upstream is not None:
            result = result, torch.autograd.grad(result, [x, *weights], upstream)
        if x.is_cuda:
            torch.cuda.synchronize()
        return result

    return step
