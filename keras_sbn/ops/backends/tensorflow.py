"""TensorFlow: eager, graph and XLA."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread
from keras_sbn.ops.backends import portable
from keras_sbn.ops.backends.portable import Apply, Branch


def is_concrete(x: Tensor) -> bool:
    return not tf.is_symbolic_tensor(x)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    if is_concrete(ok):
        return portable.require(ok, message, value)
    # XLA drops the assertion.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=ok, data=[message])]):
        return tf.identity(value)


def only_if(needed: Tensor, general: Branch, usual: Branch, operands: Any) -> Any:
    if is_concrete(needed):
        return general(operands) if needed else usual(operands)
    leaves = tf.nest.flatten(operands)

    def run(branch: Branch, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        filled = [None if leaf is None else next(rest) for leaf in leaves]
        return branch(tf.nest.pack_sequence_as(operands, filled))

    def either(action: Branch) -> Any:
        return tf.cond(needed, lambda: action(general), lambda: action(usual))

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


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return values
    return replica.all_reduce(tf.distribute.ReduceOp.SUM, list(values))


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return tf.gather(table, ids)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return tf.math.unsorted_segment_sum(rows, ids, size + 1)[:size]


def pivoted_sums(x: Tensor, pivot: Tensor, axis: int) -> tuple[Tensor, Tensor, Apply]:
    positions = position_axes(x, axis)

    # `backward` reads only the input and a constant, so it can be differentiated in turn.
    @tf.custom_gradient
    def sums(x: Tensor) -> Any:
        def backward(d_total: Tensor, d_squares: Tensor) -> Tensor:
            slope = 2 * d_squares
            return portable.scale_and_shift(x, slope, d_total - pivot * slope, axis)

        # XLA on a CPU writes out a difference that has two users, so each use spells its own.
        wide = spread(pivot, x, axis)
        total = tf.reduce_sum(x - wide, positions)
        return (total, tf.reduce_sum(tf.math.squared_difference(wide, x), positions)), backward

    return *sums(x), partial(portable.scale_and_shift, x, axis=axis)
