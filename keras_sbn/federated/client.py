"""One client's data."""

from typing import Any

from keras_sbn.arguments import check_counts
from keras_sbn.federated.epochs import as_rows
from keras_sbn.runtime.host import count_rows, map_arrays
from keras_sbn.runtime.streaming import is_data_set, is_one_shot


class Client:
    """The data of one site or device.

    Args:
        x: The inputs, as `fit` takes them: an array, table or sparse matrix, or a list or dict of
            those. Or a `PyDataset`, `tf.data.Dataset` or torch `DataLoader` of `(x, y)` batches,
            which sets its own batch size and order.
        y: The targets, if `x` holds arrays.
        sample_weight: As in `fit`, if `x` holds arrays.
        num_samples: The client's weight in the average. It defaults to the number of rows, and
            is required with a dataset.
        shuffle: Whether arrays are shuffled for each epoch, by the run's seed.
        validation_data: `(x, y)` or a dataset, which is scored after each round and by `evaluate`.

    Example:
        ```python
        import numpy as np
        from keras_sbn import federated

        x, y = np.ones((40, 3), "float32"), np.zeros(40)
        client = federated.Client(x[:30], y[:30], validation_data=(x[30:], y[30:]))
        assert client.num_samples == 30
        ```
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        num_samples: int | None = None,
        shuffle: bool = True,
        validation_data: Any = None,
    ) -> None:
        self.x, self.y, self.sample_weight = x, y, sample_weight
        rows = None
        if not is_data_set(x):
            self.x, self.y, self.sample_weight = map_arrays(as_rows, (x, y, sample_weight))
            rows = count_rows((self.x, self.y, self.sample_weight), "x, y, sample_weight")
            if not rows:
                raise ValueError("`x` must hold at least one row. Received: none")
        elif y is not None or sample_weight is not None or num_samples is None:
            raise ValueError(
                "With a dataset as `x`, give `num_samples`, and leave `y` and `sample_weight` to "
                f"its batches. Received: x={x!r}, num_samples={num_samples}"
            )
        elif is_one_shot(x):
            raise ValueError(f"`x` is read in every round, so it must not be an iterator: {x!r}")
        if isinstance(validation_data, tuple | list) and len(validation_data) not in (2, 3):
            raise ValueError(
                "`validation_data` must be `(x, y)`, `(x, y, sample_weight)` or a dataset. "
                f"Received: {len(validation_data)} items"
            )
        count: Any = rows if num_samples is None else num_samples
        check_counts(num_samples=count)
        self.num_samples = int(count)
        self.shuffle = bool(shuffle)
        self.validation_data = validation_data
