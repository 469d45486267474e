"""What decides torch's time on a GPU: kernels, reads from the device, and compiled graphs."""

import keras
import pytest
from keras import ops
from numpy.testing import assert_allclose

from keras_sbn import SupervisedBatchNormalization
from keras_sbn.runtime import internals
from tests.layers.sbn.cases import ids, normal, state, trained
from tests.running import only_on, to_numpy, to_tensors

torch = pytest.importorskip("torch")
counts = pytest.importorskip("benchmarks.torch_counts")
pytestmark = only_on("torch")

KNOWN, MIXED = ids(0, 1, 2, 0, 1, 0), ids(0, -1, 2, 0, 1, 0)
both_ranks = pytest.mark.parametrize("shape", [(6, 4), (6, 2, 3, 4)])


@both_ranks
@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize(("training", "most"), [(True, 70), (False, 12)])
def test_kernels_with_known_ids(shape, size, training, most):
    layer = SupervisedBatchNormalization(size)
    sizes = counts.watched(counts.Kernels(), layer, shape, KNOWN, training).sizes
    assert 0 < len(sizes) <= most + (15 if training and size > len(KNOWN) else 0)
    # Nothing is as large as a table, apart from the two that training writes rows into.
    assert sum(values >= 1000 * 4 for values in sizes) <= 2 * training


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("context", [KNOWN, KNOWN.astype("int64"), KNOWN.astype("f")])
def test_reads_from_the_device(context, training):
    reads = counts.watched(counts.Reads(), trained((6, 4)), (6, 4), context, training)
    assert reads.count == (2 if training else 1)


def test_one_unknown_row_does_not_make_the_batch_pay():
    context = ids(-1, *range(127))
    sizes = counts.watched(
        counts.Kernels(), trained((128, 128), 2500), (128, 128), context, True
    ).sizes
    assert max(sizes) < 128 * 2500 * 128 / 16


def compiled(layer, training, graphs):
    def record(graph, _):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    return torch.compile(lambda *a: layer(a, training=training), backend=record, fullgraph=True)


@pytest.mark.parametrize(("shape", "training"), [((6, 4), True), ((6, 2, 3, 4), False)])
def test_one_graph_that_reads_nothing_on_the_host(shape, training):
    graphs = []
    compiled(trained(shape), training, graphs)(*to_tensors([normal(shape), MIXED]))
    (code,) = graphs
    banned = (".item(", ".cpu(", "cond", "repeat_interleave", "matmul", "einsum", " @ ")
    assert not any(op in code for op in banned)


def test_compiled_inference_with_many_contexts_is_one_graph_for_any_ids():
    layer, x, graphs = trained((6, 4), 3000), to_tensors(normal((6, 4))), []
    run, contexts = compiled(layer, False, graphs), to_tensors([KNOWN, MIXED])
    with torch.no_grad():
        eager = [layer([x, context]) for context in contexts]
        found = [run(x, context) for context in contexts]
    assert_allclose(to_numpy(found), to_numpy(eager), atol=1e-4)
    assert len(graphs) == 1


def test_the_short_call_keeps_hooks_and_the_outer_training_flag():
    layer, calls = trained((6, 4)), []
    layer.register_forward_hook(lambda *_: calls.append(state(layer)[2].sum()))
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    model, data = keras.Model(inputs, layer(inputs)), to_tensors([normal((6, 4)), KNOWN])
    assert internals.needs_no_preparation(layer, data, {})
    calls.clear()
    model(data, training=True)
    layer(data)  # The flag has ended with its call.
    model(data)
    assert calls == [21, 21, 21]
    long_way = keras.Layer.__call__(layer, data, training=False)
    assert torch.equal(layer(data, training=False), long_way)


@both_ranks
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"per_context_affine": True, "min_samples": 13},
        {"center": False, "prior_scaling": False, "axis": 1, "min_samples": 3},
        {"scale": False, "per_context_affine": True, "min_samples": 1},
    ],
)
def test_the_written_gradient_is_that_of_the_portable_steps(shape, arguments, monkeypatch):
    def results():
        layer, x = trained(shape, 4, **arguments), to_tensors(normal(shape)).requires_grad_()
        loss = ops.sum(layer([x, KNOWN], training=True).sin() * to_tensors(normal(shape, 1)))
        found = torch.autograd.grad(loss, [x, *(w.value for w in layer.trainable_weights)])
        return [*to_numpy([loss, *found]), *state(layer)]

    written = results()
    monkeypatch.setattr("keras_sbn.layers.sbn.torch_training.can_train", lambda *_: False)
    for found, wanted in zip(written, results(), strict=True):
        assert_allclose(found, wanted, atol=2e-4, rtol=2e-4)
