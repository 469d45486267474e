"""What the server and the sites put in Flower's messages.

    message    to the site                        back
    query      "run": only its id                 "site": its name, and `has_other_data`
    train      "weights", "run", "strategy",      "weights": the shared ones;
               "task"; "optimizer", if the        "metrics": num-examples, loss and metrics;
               server's learning rate changed     "rows": per context, for SBN layers if any
    evaluate   "weights", "run", "strategy"       "metrics": num-examples and its scores, if any

"run" holds the run's `id`, the `name` that the server takes the site for, and `since`: the last
round in which the site's update was used. If there is none, it is 0, and "weights" also holds the
initial values of the site's local weights.
"""

from typing import Any

from keras_sbn.extras import import_extra
from keras_sbn.federated.strategy import Strategy
from keras_sbn.federated.weights import Arrays


def flower() -> Any:
    return import_extra("flwr.app", "flower")


def pack_arrays(arrays: Arrays) -> Any:
    app = flower()
    return app.ArrayRecord({key: app.Array(value) for key, value in arrays.items()})


def unpack_arrays(record: Any) -> Arrays:
    return {key: array.numpy() for key, array in record.items()}


def pack_strategy(strategy: Strategy) -> Any:
    # A record cannot hold None.
    options = {name: "" if value is None else value for name, value in strategy.options.items()}
    return flower().ConfigRecord({"name": strategy.name, **options})


def unpack_strategy(record: Any) -> Strategy:
    options = {name: None if value == "" else value for name, value in record.items()}
    return Strategy(str(options.pop("name")), **options)
