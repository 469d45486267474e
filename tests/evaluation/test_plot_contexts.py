import sys
from itertools import pairwise

import keras
import numpy as np
import pytest

from keras_sbn import SupervisedBatchNormalization as SBN
from keras_sbn.evaluation.plot_contexts import plot_contexts

pytestmark = pytest.mark.one_backend

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


class Holder(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts


def norm(rows, mean=None, variance=None, **options):
    mean = np.random.normal(size=(len(rows), 3)) if mean is None else np.asarray(mean)
    layer = SBN(len(rows), **options)
    layer.build([(None, mean.shape[1]), (None,)])
    layer.moving_mean.assign(mean)
    layer.moving_variance.assign(np.ones(mean.shape) if variance is None else variance)
    layer.samples_seen.assign(rows)
    return layer


def panels(figure):
    return {axes.get_label(): axes for axes in figure.axes}


def cells(figure):
    return panels(figure)["distance"].images[0].get_array().filled(np.nan)


def words(texts):
    return [text.get_text() for text in texts]


def legend(figure):
    key = panels(figure)["key"].get_legend()
    return words(key.get_texts()) if key else []


def test_cells_are_how_far_batch_normalization_would_move_the_rows():
    rng = np.random.default_rng(0)
    counts = [900, 500, 400]
    groups = [rng.normal(rng.normal(size=4), rng.uniform(0.2, 3, 4), (n, 4)) for n in counts]
    layer = norm(counts, [x.mean(0) for x in groups], [x.var(0) for x in groups], epsilon=0)
    pooled = np.concatenate(groups)
    moves = [(x - x.mean(0)) / x.std(0) - (x - pooled.mean(0)) / pooled.std(0) for x in groups]
    expected = [np.sqrt(np.mean(move**2)) for move in moves]

    figure = plot_contexts(Holder([layer]), context_names=np.array(["a", "$b^$", "c"]))
    figure.canvas.draw()
    axes = panels(figure)
    np.testing.assert_allclose(cells(figure), [expected], rtol=1e-5)
    assert words(axes["distance"].texts) == [f"{value:.2f}" for value in expected]
    overall = np.sqrt(np.mean(np.concatenate(moves) ** 2))
    assert axes["overall"].patches[0].get_width() == pytest.approx(overall, rel=1e-5)
    assert [bar.get_height() for bar in axes["rows"].containers[0]] == counts
    assert words(axes["distance"].get_xticklabels()) == ["a", "$b^$", "c"]
    assert legend(figure) == []


def test_unseen_and_broken_contexts_are_marked_and_move_no_other():
    layer = norm([500, 500, 0, 500], [[-1.0], [1], [99], [np.nan]], [[0.5]] * 4, epsilon=0.5)
    figure = plot_contexts(Holder([layer]))
    distance = np.sqrt((1 + (1 - np.sqrt(2)) ** 2) / 2)
    np.testing.assert_allclose(cells(figure), [[distance, distance, np.nan, np.nan]])
    marks = panels(figure)["distance"].images[1].get_array()[0]
    assert marks[:, 3].tolist() == [0, 0, 1, 1]
    assert marks[2].tolist() != marks[3].tolist()
    assert words(panels(figure)["rows"].texts) == ["500", "500", "never seen", "500"]
    assert legend(figure) == ["never seen", "not finite"]


def test_few_rows_are_flagged_and_do_not_set_the_scale():
    layer = norm([1e6, 20, 19], [[0.0], [0], [20]])
    figure = plot_contexts(Holder([layer, norm([1, 1, 1], np.zeros((3, 1)))]))
    labels = panels(figure)["rows"].texts
    assert words(labels) == ["1 to 1M", "1 to 20", "1 to 19"]
    assert [label.get_fontweight() for label in labels] == ["normal", "normal", "bold"]
    assert legend(figure) == ["few rows"]
    assert panels(figure)["distance"].images[0].get_clim() == (0, 0.5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nested_shared_and_wrapped_layers_appear_once_in_order():
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.inner = norm([0, 0, 0], name="bn")

        def call(self, inputs):
            return self.inner(inputs)

        def compute_output_shape(self, input_shape):
            return input_shape[0]

    def inputs():
        return keras.Input((3,)), keras.Input((), dtype="int32")

    x, context = inputs()
    shared = norm([400, 400], np.ones((2, 3)), np.zeros((2, 3)), epsilon=0, name="bn")
    backbone = keras.Model([x, context], shared([shared([x, context]), context]), name="backbone")
    x, context = inputs()
    y = backbone([norm([400, 400], name="stem")([x, context]), context])
    figure = plot_contexts(keras.Model([x, context], Block()([y, context])))
    figure.canvas.draw()
    names = words(panels(figure)["distance"].get_yticklabels())
    assert names == ["stem", "backbone/bn", "block/bn"]
    assert np.isfinite(cells(figure)).tolist() == [[True, True, False]] * 2 + [[False] * 3]
    assert cells(figure)[1, :2].tolist() == [0, 0]


@pytest.mark.parametrize(("num_layers", "num_contexts"), [(1, 2), (34, 48)])
def test_labels_neither_overlap_nor_leave_the_figure(num_layers, num_contexts):
    # From 34 by 48 on, cells are at their smallest and only the figure grows.
    rows = np.arange(num_contexts) * 12345
    layers = [norm(rows, name=f"{'very_long_' * 6}{i}") for i in range(num_layers)]
    names = [f"{'a long name ' * 4}{k}" for k in range(num_contexts)]
    figure = plot_contexts(Holder(layers), context_names=names)
    figure.draw_without_rendering()
    axes = panels(figure)
    across = [tick.label2 for tick in axes["distance"].xaxis.get_major_ticks()]
    for texts in (across, axes["distance"].get_yticklabels(), axes["rows"].texts):
        assert len(set(words(texts))) == len(texts)
        boxes = [text.get_window_extent() for text in texts]
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize("names", [["a"], "ab", {"a", "b"}, {"b": 1, "a": 0}, 2])
def test_bad_names_are_refused_before_a_figure_is_opened(names):
    with pytest.raises(ValueError, match="`context_names` must list 2 names"):
        plot_contexts(Holder([norm([1, 1])]), context_names=names)
    assert not pyplot.get_fignums()


def test_bad_models_are_refused():
    with pytest.raises(TypeError, match="must be a Keras model"):
        plot_contexts("model.keras")
    with pytest.raises(ValueError, match="has none"):
        plot_contexts(Holder([keras.layers.BatchNormalization()]))
    with pytest.raises(ValueError, match="must be built"):
        plot_contexts(Holder([SBN(2)]))


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot_contexts(Holder([norm([1, 1])]))
