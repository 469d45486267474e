"""One seed on one split: how its copies of the model are trained and asked."""

import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras.layers import BatchNormalization

from keras_sbn.adaptation.model import ContextModel
from keras_sbn.adaptation.targets import check_levels
from keras_sbn.callbacks.recalibrate import Recalibrate
from keras_sbn.evaluation import candidates
from keras_sbn.evaluation.scorer import Scorer
from keras_sbn.evaluation.splitter import Plan, Split
from keras_sbn.evaluation.study_data import StudyData
from keras_sbn.evaluation.zscore import ZScore
from keras_sbn.graph.finding import find_layers
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.optimizers.copying import compile_like
from keras_sbn.runtime.host import to_host
from keras_sbn.runtime.shuffling import ShuffledBatches
from keras_sbn.statistics.calibration import calibrate
from keras_sbn.statistics.labels import log_scores
from keras_sbn.statistics.rows import Batch
from keras_sbn.statistics.source import Source
from keras_sbn.surgery.convert import convert


@dataclass(frozen=True)
class Setup:
    """What all the runs of a comparison share."""

    model: keras.Model
    data: StudyData
    reinitialize: bool
    fit_args: dict[str, Any]
    # The arguments that `convert` or `ContextModel` needs for this model.
    conversion: dict[str, Any]
    logits: bool | None
    scorer: Scorer
    zscore: ZScore
    labels_per_class: int | None
    # Why a `ContextModel` refuses these targets, if it does.
    refusal: str

    @property
    def trains_bn(self) -> bool:
        return any(x.trainable for x in find_layers(self.model, BatchNormalization))


@dataclass(frozen=True)
class Run:
    """The models of a run start from the same weights, and take equally many steps."""

    setup: Setup
    split: Split
    seed: int
    # Takes the rate that fine-tuning chooses.
    rates: list[float] = field(default_factory=list)

    @property
    def data(self) -> StudyData:
        return self.setup.data

    def plain_copy(self) -> keras.Model:
        keras.utils.set_random_seed(self.seed)
        return candidates.plain_copy(self.setup.model, self.setup.reinitialize)

    def fit(self, model: keras.Model, inputs: Callable[[np.ndarray], Any]) -> bool:
        """Compiles and trains a plain Keras model. `inputs` gives its inputs for some rows.

        The statistics that training moved are then measured, as a `ContextModel`'s are, since
        moving averages lag. Returns whether any had moved.
        """
        rows, arguments = self._prepare(model, inputs)
        x, weights = inputs(rows), arguments.pop("sample_weight", None)
        norms = find_layers(model, (BatchNormalization, SupervisedBatchNormalization))
        before = {norm: to_host(norm.moving_variance).copy() for norm in norms}
        arguments["callbacks"] = self._own_callbacks(x if norms else None)
        data = keras.utils.pack_x_y_sample_weight(x, self.data.y[rows], weights)
        batch_size = arguments.pop("batch_size")
        arguments.setdefault("validation_batch_size", batch_size)
        model.fit(ShuffledBatches(data, batch_size, self.seed), **arguments | {"shuffle": False})
        moved = [norm for norm in norms if (to_host(norm.moving_variance) != before[norm]).any()]
        if moved and not candidates.diverged(model):
            calibrate(model, moved, Source("x", x, batch_size=batch_size))
        return bool(moved)

    def fit_by_context(self, model: keras.Model) -> None:
        """Compiles and trains a `ContextModel`, which draws its batches and settles by itself."""
        rows, arguments = self._prepare(model, self.data.inputs)
        arguments["callbacks"] = self._own_callbacks(None)
        if "validation_data" in arguments:
            arguments["validation_context"] = self.data.contexts[self.split.train[len(rows) :]]
        x, y, contexts = self.data.inputs(rows), self.data.y[rows], self.data.contexts[rows]
        try:
            model.fit(x, y, context=contexts, seed=self.seed, **arguments)
        except ValueError:
            if not candidates.diverged(model):  # Then it cannot be measured, which the report says.
                raise

    def predict(self, model: keras.Model, x: Any, **options: Any) -> np.ndarray:
        """Log-scores of the classes, or the predicted values in the shape of the targets."""
        batch_size = self.setup.fit_args.get("batch_size")
        outputs = model.predict(x, batch_size=batch_size, verbose=0, **options)
        values = np.asarray(keras.tree.flatten(outputs)[0], "float64")
        if self.data.is_classification:
            return log_scores(values.reshape(len(values), -1), self.setup.logits)
        return values.reshape(-1, *self.data.targets.shape[1:])

    def nan(self) -> np.ndarray:
        """In the place of `predict` on the test rows, for a model that has diverged."""
        data = self.data
        shape = (data.num_classes,) if data.is_classification else data.targets.shape[1:]
        return np.full((len(self.split.test), *shape), np.nan)

    def _own_callbacks(self, x: Any) -> list[keras.callbacks.Callback]:
        """Copies of the user's. A `Recalibrate` measures `x`, or is left out if that is None."""
        # A callback remembers its best score. Shallow, since one that was used holds its model.
        callbacks = [copy.copy(callback) for callback in _callbacks(self.setup.fit_args)]
        for callback in callbacks:
            if isinstance(callback, Recalibrate):
                callback.data = x  # Its own may hold test rows, and has ids or lacks them.
                callback.check_rows = False  # These are the training rows.
        return [c for c in callbacks if x is not None or not isinstance(c, Recalibrate)]

    def _prepare(
        self, model: keras.Model, inputs: Callable[[np.ndarray], Any]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Compiles `model`. Returns the rows to fit, and the other arguments of `fit`."""
        compile_like(self.setup.model, model)
        arguments = {"verbose": 0, **self.setup.fit_args}
        weights, rows = arguments.pop("sample_weight", None), self.split.train
        if share := arguments.pop("validation_split", None):
            rows, apart = np.split(rows, [int(len(rows) * (1 - share))])
            if not len(rows) or not len(apart) or not 0 < share < 1:
                raise ValueError(
                    f"`validation_split` must leave some of the {len(self.split.train)} training "
                    f"rows on each side. Received: validation_split={share}"
                )
            arguments["validation_data"] = keras.utils.pack_x_y_sample_weight(
                inputs(apart), self.data.y[apart], None if weights is None else weights[apart]
            )
        if weights is not None:
            arguments["sample_weight"] = weights[rows]
        steps = arguments.get("steps_per_epoch")  # As Keras sizes the batches of arrays.
        arguments.setdefault("batch_size", -(-len(rows) // steps) if steps else 32)
        keras.utils.set_random_seed(self.seed)
        return rows, arguments


def refusal(
    model: keras.Model, data: StudyData, plan: Plan, conversion: dict[str, Any], held_out: float
) -> str:
    """Why a `ContextModel` would refuse some split's targets, less the share `held_out`, or "".

    What it or `convert` refuses in the model itself is raised, before any training.
    """
    if not plan.new_contexts:
        convert(model, 2, **conversion)
        return ""
    table = ContextModel(model, [0, 1], **conversion).context_table
    for split in itertools.chain(*plan.splits):
        for rows in split.train, split.train[: int(len(split.train) * (1 - held_out))]:
            try:
                check_levels(table, [Batch([], data.y[rows], data.contexts[rows])], model.loss)
            except ValueError as error:
                return str(error)
    return ""


def read_fit_args(data: StudyData, fit_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `fit`, after a check that many copies on other rows can share them."""
    fit_args = {name: value for name, value in fit_args.items() if value is not None}
    if "validation_data" in fit_args:
        raise ValueError(
            "`validation_data` cannot be used, since it has no contexts. Pass `validation_split`, "
            "which takes its rows from each run's training rows."
        )
    writers = keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore
    for callback in _callbacks(fit_args):
        if isinstance(callback, (*writers, keras.callbacks.CSVLogger)):
            raise ValueError(
                "`callbacks` must write no files, since every copy would overwrite them. "
                f"Received: a {type(callback).__name__}"
            )
    if "sample_weight" in fit_args:
        weights = fit_args["sample_weight"] = to_host(fit_args["sample_weight"])
        if weights.shape[:1] != data.y.shape[:1]:
            raise ValueError(
                f"`sample_weight` must have one value for each of the {len(data.y)} rows. "
                f"Received: shape {weights.shape}"
            )
    return fit_args


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Keras draws its seeds from Python's generator, so later models stay as random as before."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _callbacks(fit_args: dict[str, Any]) -> list[keras.callbacks.Callback]:
    return keras.tree.flatten(fit_args.get("callbacks") or [])
