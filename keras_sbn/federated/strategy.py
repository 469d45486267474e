"""FedWon (Zhuang and Lyu, 2023) and the methods it is compared with.

All of them average what they share, weighted by the clients' sample counts. They differ in the
network, in what stays on the client, and in how the client steps.
"""

import math
from numbers import Integral, Real
from typing import Any

import keras
from keras import layers

from keras_sbn.federated.hidden_state import Buffer
from keras_sbn.federated.weights import Weights
from keras_sbn.graph.finding import describe, find_layers
from keras_sbn.layers.affine_normalization import AffineNormalization
from keras_sbn.layers.weight_standardization import RELU_GAIN, WeightStandardized
from keras_sbn.optimizers.adaptive_gradient_clipping import AdaptiveGradientClipping
from keras_sbn.optimizers.wrapper import Proximal
from keras_sbn.surgery.norm_swaps import replace_batch_norm
from keras_sbn.surgery.to_norm_free import to_norm_free, to_standardize

# Each strategy's options, with their defaults.
_OPTIONS: dict[str, dict[str, Any]] = {
    "standalone": {},
    "fedavg": {},
    "fedprox": {"mu": 0.01},
    "fedavg-gn": {"groups": 32},
    "fedavg-ln": {},
    "silobn": {},
    "fixbn": {"freeze_after": None},
    "fedbn": {},
    "fedwon": {"clipping": 0.64},
}
_RULES: dict[str, tuple[Any, float, str]] = {
    "mu": (Real, 0, "a finite number, 0 or more"),
    "groups": (Integral, 1, "a positive integer"),
    "freeze_after": (Integral, 0, "a number of rounds, 0 or more, or None"),
    "clipping": (Real, math.ulp(0), "a positive, finite number, or None"),
}
_STAND_INS = {"fedavg-gn": layers.GroupNormalization, "fedavg-ln": layers.LayerNormalization}

# The layers that keep moving statistics: BN, and this package's SBN, mode and mixture norms.
BATCH_NORMS = (layers.BatchNormalization, AffineNormalization)


class Strategy:
    """A federated method. Wherever one is taken, its name alone gives the default options.

    - `"standalone"`: Nothing is shared.
    - `"fedavg"`: Everything is shared.
    - `"fedprox"`: FedAvg, and the loss gains `mu / 2 * norm(w - w_global)^2`. The reported loss
      leaves that term out. The option `mu` defaults to 0.01.
    - `"fedavg-gn"`: FedAvg with group normalization in the place of BN. The option `groups` is
      the most that `prepare` gives a layer, by default 32. A group holds at least 2 channels, and
      at least 16 after a dense layer.
    - `"fedavg-ln"`: FedAvg with layer normalization in the place of BN.
    - `"silobn"`: BN's moving statistics stay on each client.
    - `"fixbn"`: BN's statistics are shared for `freeze_after` rounds, by default half of them.
      Then they are fixed and used in training too, while gamma and beta go on learning.
    - `"fedbn"`: Whole BN layers stay on each client.
    - `"fedwon"`: FedAvg with adaptive gradient clipping, on a network without BN whose
      convolutions have standardized weights. The option `clipping` is the threshold, by default
      0.64, and None turns it off. The last dense layer is not clipped. If the model was compiled
      with an `AdaptiveGradientClipping`, that is used instead. The option `all_convolutions` is
      as in `to_norm_free`.

    Args:
        name: One of the names above.
        **options: The options of that method.

    Example:
        ```python
        from keras_sbn import federated, models

        strategy = federated.Strategy("fedwon")
        model = strategy.prepare(models.sensor_cnn((24, 8), num_classes=6))
        assert len(strategy.shared_weights(model)) == len(model.weights)
        ```
    """

    def __init__(self, name: str, /, **options: Any) -> None:
        if not isinstance(name, str) or name not in _OPTIONS:
            raise ValueError(
                f"A strategy's name must be one of {', '.join(_OPTIONS)}. Received: {name!r}"
            )
        self.name = name
        self.options = dict(_OPTIONS[name])
        # It only shapes the network, so it stays out of `options`, which a checkpoint must match.
        self.all_convolutions = options.pop("all_convolutions", None) if name == "fedwon" else None
        for option, value in options.items():
            if option not in self.options:
                known = [*self.options, *["all_convolutions"] * (name == "fedwon")]
                raise ValueError(
                    f"Strategy '{name}' takes {', '.join(known) or 'no options'}. "
                    f"Received: {option}={value!r}"
                )
            self.options[option] = _checked(option, value)

    def __repr__(self) -> str:
        options = "".join(f", {option}={value!r}" for option, value in self.options.items())
        if self.all_convolutions is not None:
            options += f", all_convolutions={self.all_convolutions}"
        return f"Strategy({self.name!r}{options})"

    def prepare(self, model: keras.Model) -> keras.Model:
        """The network that this strategy trains, to be compiled afterwards.

        "fedwon", "fedavg-gn" and "fedavg-ln" return a changed copy of `model`, unless it suits
        them already. The others return `model` itself.
        """
        if self.name == "fedwon" and _fault(self, model):
            # BN's shift goes with it, so each convolution needs a bias.
            model = to_norm_free(
                model, all_convolutions=self.all_convolutions, gamma=RELU_GAIN, use_bias=True
            )
        elif self.name in _STAND_INS and find_layers(model, layers.BatchNormalization):
            model = replace_batch_norm(model, _STAND_INS[self.name], **self.options)
        if fault := _fault(self, model):
            raise ValueError(fault)
        return model

    def shared_weights(self, model: keras.Model) -> list[keras.Variable]:
        """The weights of `model` that leave a client. The rest are its local state."""
        weights = Weights(model)
        return [
            weights.variables[k] for k in shared_keys(self, weights) if k not in weights.buffers
        ]


def check_model(strategy: Strategy, model: keras.Model) -> None:
    """Raises unless `model` suits `strategy`."""
    if fault := _fault(strategy, model):
        changes_model = strategy.name in ("fedwon", *_STAND_INS)
        advice = f" Compile `{strategy!r}.prepare(model)` in its place." if changes_model else ""
        raise ValueError(fault + advice)


def shared_keys(strategy: Strategy, weights: Weights) -> list[str]:
    def is_local(layer: keras.Layer, variable: keras.Variable) -> bool:
        match strategy.name:
            case "fedbn" | "silobn" if isinstance(variable, Buffer):
                return True
            case "standalone":
                return True
            case "fedbn":
                return isinstance(layer, BATCH_NORMS)
            case "silobn":
                is_affine = isinstance(layer, BATCH_NORMS) and variable.name in ("gamma", "beta")
                return isinstance(layer, BATCH_NORMS) and not (variable.trainable or is_affine)
        return False

    return [key for key, v in weights.variables.items() if not is_local(weights.layers[key], v)]


def wrap_optimizer(strategy: Strategy, optimizer: Any, weights: Weights) -> Any:
    """The optimizer that a client steps with: `optimizer`, or a wrapper around it."""
    if strategy.options.get("mu"):
        return Proximal(optimizer, strategy.options["mu"])
    # A model that was compiled with clipping of its own keeps that.
    if strategy.options.get("clipping") and not isinstance(optimizer, AdaptiveGradientClipping):
        dense = [x for x in weights.layers.values() if isinstance(x, layers.Dense)]
        return AdaptiveGradientClipping(
            optimizer,
            threshold=strategy.options["clipping"],
            exclude=[layer for layer in dense[-1:] if layer.trainable_weights],
        )
    return optimizer


def _fault(strategy: Strategy, model: keras.Model) -> str | None:
    """Why `model` would make `strategy` another method than it claims to be, if it would."""
    name, norms = strategy.name, find_layers(model, BATCH_NORMS)
    start = f"Under '{name}', `model` must have"
    if name in ("silobn", "fixbn", "fedbn") and not norms:
        return f"{start} batch normalization, but {describe(model)} has none."
    if name in ("fedwon", *_STAND_INS) and norms:
        return f"{start} no batch normalization, but has {describe(norms[0])}."
    if name in _STAND_INS and not find_layers(model, _STAND_INS[name]):
        return f"{start} {_STAND_INS[name].__name__}, but {describe(model)} has none."
    for plain in to_standardize(model, strategy.all_convolutions) if name == "fedwon" else ():
        if not any(x.stock_class is type(plain) for x in find_layers(model, WeightStandardized)):
            kind = type(plain).__name__
            return f"{start} WS{kind} convolutions, but {describe(model)} has only {kind}."
    return None


def _checked(option: str, value: Any) -> Any:
    kind, least, rule = _RULES[option]
    if value is None and option in ("freeze_after", "clipping"):
        return None
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:
        raise ValueError(f"`{option}` must be {rule}. Received: {option}={value!r}")
    return int(value) if kind is Integral else float(value)
