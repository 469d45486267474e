"""TensorFlow: eager, graph and XLA."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread
from keras_sbn.ops.backends import portable
from keras_sbn.ops.backends.portable import Branch

# The most float32 terms that one pass may add up: a longer sum drifts when the mean is large.
_SHORT_SUM = 512


def is_concrete(x: Tensor) -> bool:
    return not tf.is_symbolic_tensor(x)


def assert_in_graph(ok: Tensor, message: str, value: Tensor) -> Tensor:
    # XLA drops the assertion.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=ok, data=[message])]):
        return tf.identity(value)


def branch(flag: Tensor, usual: Branch, general: Branch, operands: Any) -> Any:
    leaves = tf.nest.flatten(operands)

    def run(branch: Branch, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        filled = [None if leaf is None else next(rest) for leaf in leaves]
        return branch(tf.nest.pack_sequence_as(operands, filled))

    def either(action: Branch) -> Any:
        return tf.cond(flag, lambda: action(usual), lambda: action(general))

    # The backward pass recomputes its branch. With TensorFlow's own gradient of `cond`, shapes
    # cross from one `cond` to the next, and XLA compiles again whenever a weight has changed.
    @tf.custom_gradient
    def forward(*tensors: Tensor) -> Any:
        def backward(*upstream: Tensor) -> Any:
            def gradients(branch: Branch) -> list[Tensor]:
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(tensors)
                    results = tf.nest.flatten(run(branch, tensors))
                found = tape.gradient(
                    results, tensors, list(upstream), unconnected_gradients="zero"
                )
                return [tf.convert_to_tensor(gradient) for gradient in found]

            return either(gradients)

        return either(lambda branch: run(branch, tensors)), backward

    return forward(*(leaf for leaf in leaves if leaf is not None))


def loop(end: Tensor, stride: int, step: Callable[[Any, Any], Any], values: Any) -> Any:
    if is_concrete(end):
        return portable.loop(end, stride, step, values)

    def body(start: Tensor, values: Any) -> Any:
        return start + stride, step(start, values)

    # One step at a time, since the point of the loop is to bound memory.
    found = tf.while_loop(lambda start, _: start < end, body, (0, values), parallel_iterations=1)
    return tf.nest.map_structure(tf.stop_gradient, found[1])


def is_alone(x: Tensor | bool) -> bool:
    replica = tf.distribute.get_replica_context()
    return replica is None or replica.num_replicas_in_sync == 1


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    if is_alone(values[0]):
        return values
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, list(values))


def cast(x: Tensor, dtype: str) -> Tensor:
    # Inside a user's `cond`, the gradient of `branch` cannot reach a tensor from outside it.
    return tf.identity(ops.cast(x, dtype))


def gather(table: Tensor, ids: Tensor) -> Tensor:
    # The reshape makes the gradient dense, which forward mode needs.
    return tf.gather(tf.reshape(table, ops.shape(table)), ids)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    # On a CPU `unsorted_segment_sum` is half as fast, and its gradient makes two more passes.
    @tf.custom_gradient
    def pool(rows: Tensor) -> Any:
        sums = tf.scatter_nd(ids[:, None], rows, (size + 1, rows.shape[1]))[:size]
        return sums, lambda d_sums: tf.gather(tf.pad(d_sums, [[0, 1], [0, 0]]), ids)

    return pool(rows)


def assign_rows(variable: keras.Variable, ids: Tensor | None, rows: Tensor) -> None:
    if ids is None or tf.distribute.has_strategy():
        return portable.assign_rows(variable, ids, rows)
    variable.value.scatter_update(tf.IndexedSlices(rows, ids))
    # After a scatter, TensorFlow would copy the whole variable at every read.
    tf.raw_ops.DisableCopyOnRead(resource=variable.value.handle)


def _mean(x: Tensor, axis: int) -> Tensor:
    # An axis at a time keeps each sum short, and is twice as fast under XLA on a CPU.
    for position in reversed(position_axes(x, axis)):
        x = tf.reduce_mean(x, position)
    return x


def _size(x: Tensor, axis: int) -> Tensor | int:
    size = math.prod(ops.shape(x)[position] for position in position_axes(x, axis))
    return size if isinstance(size, int) else tf.cast(size, x.dtype)


def position_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    size = _size(x, axis)

    # Each `backward` reads only inputs and outputs, so it can be differentiated in turn.
    @tf.custom_gradient
    def moments(x: Tensor) -> Any:
        def backward(d_mean: Tensor, d_variance: Tensor) -> Tensor:
            # Forward mode comes here before there are outputs.
            mean = outputs[0] if outputs else _mean(x, axis)
            slope = d_variance * (2 / size)
            return portable.scale_and_shift(x, slope, d_mean / size - mean * slope, axis)

        centre = _mean(x, axis)
        if any((x.shape[i] or math.inf) > _SHORT_SUM for i in position_axes(x, axis)):
            centre += _mean(x - spread(centre, x, axis), axis)
        squares = tf.math.squared_difference(x, spread(centre, x, axis))
        return (centre, _mean(squares, axis)), backward

    outputs: list[Tensor] = []
    outputs.extend(moments(x))
    return outputs[0], outputs[1]


def scale_and_shift_to_train(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    size = _size(x, axis)

    @tf.custom_gradient
    def apply(x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        def backward(dy: Tensor) -> Any:
            return dy * spread(scale, x, axis), _mean(dy * x, axis) * size, _mean(dy, axis) * size

        return portable.scale_and_shift(x, scale, shift, axis), backward

    return apply(x, scale, shift)
