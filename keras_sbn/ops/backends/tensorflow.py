"""TensorFlow: eager, graph and XLA."""

from collections.abc import Sequence

import tensorflow as tf

from keras_sbn.ops import Tensor
from keras_sbn.ops.backends import portable


def is_concrete(x: Tensor) -> bool:
    return not tf.is_symbolic_tensor(x)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    if is_concrete(ok):
        return portable.require(ok, message, value)
    # XLA drops the assertion.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=ok, data=[message])]):
        return tf.identity(value)


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return values
    return replica.all_reduce(tf.distribute.ReduceOp.SUM, list(values))


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return tf.gather(table, ids)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return tf.math.unsorted_segment_sum(rows, ids, size + 1)[:size]
