"""The tools that people who classify signals use, on the folds and rows of `protocol`.

    python -m benchmarks.peers --data DATA [uci_emg hapt ...]          # their accuracy
    python -m benchmarks.peers --data DATA --time [uci_emg hapt ...]   # their times, and ours

Whatever a peer can choose, it chooses on a third of the training contexts.
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import keras_sbn
from benchmarks import protocol, timing
from benchmarks.protocol import Data

# Labels of each class. 0 stands for the whole first session, without labels.
COUNTS = (0, 1, 5, 20)
# Gives the class of each row.
Predictor = Callable[[np.ndarray], np.ndarray]


class Peer:
    """A method that is trained once, and then calibrated for each new context."""

    needs_labels = False

    def tune(self, train: Data, counts: Sequence[int]) -> None:
        """Makes its choices, if it has any."""

    def fit(self, train: Data) -> None:
        raise NotImplementedError

    def calibrate(self, x: np.ndarray, y: np.ndarray | None) -> Predictor:
        raise NotImplementedError


def hudgins(x: np.ndarray) -> np.ndarray:
    """Each channel's log mean absolute value, log waveform length, zero crossings and turns."""
    steps = np.diff(x, axis=1)
    sizes = [np.log(np.abs(signal).mean(axis=1) + 1e-3) for signal in (x, steps)]
    crossings = [(signal[:, 1:] * signal[:, :-1] < 0).mean(axis=1) for signal in (x, steps)]
    return np.hstack(sizes + crossings).astype("float64")


def lda() -> LinearDiscriminantAnalysis:
    return LinearDiscriminantAnalysis("lsqr", shrinkage="auto")


def moved_means(
    shared: LinearDiscriminantAnalysis, features: np.ndarray, y: np.ndarray, share: float
) -> Predictor:
    """Adaptive LDA: the shared covariance, with class means moved this `share` to the user's."""
    means = shared.means_.copy()
    for k in np.flatnonzero(np.isin(shared.classes_, y)):
        means[k] += share * (features[y == shared.classes_[k]].mean(axis=0) - means[k])
    kernel = np.linalg.lstsq(shared.covariance_, means.T, rcond=None)[0]
    bias = -0.5 * np.sum(means.T * kernel, axis=0)
    return lambda rows: shared.classes_[(rows @ kernel + bias).argmax(axis=1)]


def own_lda(shared: LinearDiscriminantAnalysis, features: np.ndarray, y: np.ndarray) -> Predictor:
    """LDA on the user's rows alone. Too few to give a covariance, they borrow the shared one."""
    if np.unique(y, return_counts=True)[1].min() < 3:
        return moved_means(shared, features, y, 1.0)
    return lda().fit(features, y).predict


class SharedLDA(Peer):
    """One LDA with shrinkage on Hudgins's features, for everybody."""

    def fit(self, train: Data) -> None:
        self.shared = lda().fit(hudgins(train.x), train.y)

    def calibrate(self, x: np.ndarray, y: np.ndarray | None) -> Predictor:
        return lambda rows: self.shared.predict(hudgins(rows))


class OwnLDA(SharedLDA):
    """The same, fitted to each user's own labels."""

    needs_labels = True

    def calibrate(self, x: np.ndarray, y: np.ndarray | None) -> Predictor:
        if y is None:
            raise ValueError("The user's own LDA needs labels.")
        predict = own_lda(self.shared, hudgins(x), y)
        return lambda rows: predict(hudgins(rows))


class Covariance(NamedTuple):
    """How a window becomes a matrix. Delayed copies of the channels show it their spectrum."""

    delays: int = 1
    estimator: str = "oas"
    shrinkage: float = 1e-4
    assume_centered: bool = False


class Riemann(Peer):
    """pyRiemann: each context's covariances, in the tangent space at their own mean."""

    def __init__(self, covariance: Covariance | None = None) -> None:
        self.covariance = covariance or Covariance()
        # The name of the classifier, by the labels of each class.
        self.ways = {0: "logistic"}

    def tune(self, train: Data, counts: Sequence[int]) -> None:
        known, held_out = protocol.split(train, 0)
        contexts = list(protocol.new_contexts(held_out))
        contexts = contexts[:: max(1, len(contexts) // 8)]
        delays, best = max(2, 16 // train.x.shape[-1]), -np.inf
        if not contexts or not len(known.y):
            return
        for covariance in (
            Covariance(),
            Covariance(delays, "scm", 0.01),
            Covariance(delays, "scm", 0.01, assume_centered=True),
        ):
            rival = Riemann(covariance)
            rival.fit(known)
            found = {count: rival._accuracy_of_ways(contexts, count) for count in counts}
            if (total := sum(max(ways.values()) for ways in found.values())) > best:
                best, self.covariance = total, covariance
                self.ways = {n: max(ways, key=ways.__getitem__) for n, ways in found.items()}

    def fit(self, train: Data) -> None:
        rows = [np.flatnonzero(train.context == name) for name in np.unique(train.context)]
        features = np.vstack([self._recentre(train.x[own])[1] for own in rows])
        y = train.y[np.concatenate(rows)]
        self.logistic = LogisticRegression(max_iter=1000).fit(features, y)
        self.shared = lda().fit(features, y)

    def calibrate(self, x: np.ndarray, y: np.ndarray | None) -> Predictor:
        count = 0 if y is None else np.unique(y, return_counts=True)[1].max()
        way = self.ways[min((n for n in self.ways if n >= count), default=max(self.ways))]
        transform, features = self._recentre(x)
        predict = self._ways(features, y)[way]()
        return lambda rows: predict(transform(rows))

    def _recentre(self, x: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """The map into the tangent space at the mean of `x`, and `x` under it."""
        from pyriemann.estimation import Shrinkage, TimeDelayCovariances
        from pyriemann.tangentspace import TangentSpace

        delays, estimator, shrinkage, centered = self.covariance
        covariances = TimeDelayCovariances(delays, estimator, assume_centered=centered)
        steps = make_pipeline(covariances, Shrinkage(shrinkage), TangentSpace())
        features = steps.fit_transform(x.swapaxes(1, 2).astype("float64"))
        return lambda rows: steps.transform(rows.swapaxes(1, 2).astype("float64")), features

    def _ways(
        self, features: np.ndarray, y: np.ndarray | None
    ) -> dict[str, Callable[[], Predictor]]:
        """What builds each classifier of a context's tangent vectors."""
        ways = {"logistic": lambda: self.logistic.predict, "LDA": lambda: self.shared.predict}
        if y is not None:
            ways["own LDA"] = partial(own_lda, self.shared, features, y)
            own = cache(lambda: LogisticRegression(max_iter=1000).fit(features, y))
            ways["own logistic"] = lambda: own().predict
            ways["both logistics"] = lambda: partial(self._vote, own())
            for share in 0.25, 0.5, 0.75, 1.0:
                ways[f"means moved {share}"] = partial(moved_means, self.shared, features, y, share)
        return ways

    def _vote(self, own: LogisticRegression, rows: np.ndarray) -> np.ndarray:
        votes = self.logistic.predict_proba(rows) / 2  # The user's own is the less confident.
        votes[:, np.searchsorted(self.logistic.classes_, own.classes_)] += own.predict_proba(rows)
        return self.logistic.classes_[votes.argmax(axis=1)]

    def _accuracy_of_ways(
        self, contexts: list[tuple[int, Data, Data]], count: int
    ) -> dict[str, float]:
        totals: dict[str, float] = {}
        for _, first, later in contexts:
            x, y = given(first, count)
            transform, features = self._recentre(x)
            rows = transform(later.x)
            for name, build in self._ways(features, y).items():
                totals[name] = totals.get(name, 0) + float(np.mean(build()(rows) == later.y))
        return totals


class Ours(Peer):
    """`band_power_net` in a `ContextModel`, here to be timed beside the others."""

    def fit(self, train: Data) -> None:
        network = keras_sbn.models.band_power_net(train.x.shape[1:], int(train.y.max()) + 1)
        self.model = keras_sbn.ContextModel(network, np.unique(train.context))
        protocol.compiled(self.model, train).fit(
            train.x, train.y, protocol.BATCH_SIZE, protocol.epochs(train), context=train.context,
            verbose=0,
        )  # fmt: skip

    def calibrate(self, x: np.ndarray, y: np.ndarray | None) -> Predictor:
        self.model.adapt(x, "new", y)
        model, new = self.model, self.model.encode("new")
        return lambda rows: model.predict_on_batch([rows, np.full(len(rows), new)]).argmax(axis=1)


PEERS: dict[str, type[Peer]] = {"shared LDA": SharedLDA, "own LDA": OwnLDA, "pyRiemann": Riemann}


def given(first: Data, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """What a new context gives of its first session: `count` labelled rows of each class."""
    if not count:
        return first.x, None
    few = protocol.labelled(first, count)
    return few.x, few.y


def scores(
    train: Data, held_out: Data, counts: Sequence[int] = COUNTS, names: Sequence[str] = (*PEERS,)
) -> dict[str, dict[int, dict[int, float]]]:
    """Accuracy in percent, by peer, labels of each class and held-out context."""
    found: dict[str, dict[int, dict[int, float]]] = {}
    for name in names:
        peer = PEERS[name]()
        peer.tune(train, counts)
        peer.fit(train)
        found[name] = {count: {} for count in counts if count or not peer.needs_labels}
        for context, first, later in protocol.new_contexts(held_out):
            for count, accuracies in found[name].items():
                predict = peer.calibrate(*given(first, count))
                accuracies[context] = 100 * float(np.mean(predict(later.x) == later.y))
    return found


def table(accuracies: dict[str, dict[int, list[float]]]) -> str:
    """Each method's mean over the contexts, by the labels of each class."""
    lines = [f"{'labels of each class':<22}" + "".join(f"{count:>7}" for count in COUNTS)]
    for name, found in accuracies.items():
        cells = [f"{np.mean(found[n]):7.1f}" if n in found else f"{'-':>7}" for n in COUNTS]
        lines.append(f"{name:<22}" + "".join(cells))
    return "\n".join(lines)


def print_accuracy(data: Data) -> None:
    folds = [scores(*protocol.split(data, fold)) for fold in range(protocol.FOLDS)]
    joined = {
        name: {n: [value for fold in folds for value in fold[name][n].values()] for n in counts}
        for name, counts in folds[0].items()
    }
    print(table(joined))


def print_times(data: Data, seconds: float = 2) -> None:
    """On the first fold. Training includes compiling, but not the peers' tuning."""
    train, held_out = protocol.split(data, 0)
    _, first, later = next(protocol.new_contexts(held_out))
    x, y = given(first, 5)
    peers, training = {name: make() for name, make in (PEERS | {"ours": Ours}).items()}, {}
    for name, peer in peers.items():
        peer.tune(train, [5])
        start = time.perf_counter()
        peer.fit(train)
        training[name] = time.perf_counter() - start
    calibrating = timing.medians({n: partial(p.calibrate, x, y) for n, p in peers.items()}, seconds)
    steps = {name: partial(peer.calibrate(x, y), later.x[:1]) for name, peer in peers.items()}
    predicting = timing.medians(steps, seconds)
    print(f"{'':<12}{'train, s':>10}{'calibrate on 5 labels, ms':>28}{'one window, ms':>17}")
    for name in peers:
        print(f"{name:<12}{training[name]:10.2f}{calibrating[name]:28.2f}{predicting[name]:17.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["uci_emg"], help=".npz files in DATA")
    folder = os.environ.get("KERAS_SBN_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--time", action="store_true", help="measure times, not accuracy")
    args = parser.parse_args(argv)
    for name in args.names:
        print(name, flush=True)
        (print_times if args.time else print_accuracy)(protocol.load(args.data / f"{name}.npz"))


if __name__ == "__main__":
    main()
