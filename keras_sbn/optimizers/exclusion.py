"""Finds a layer's weights among an optimizer's variables, before and after saving.

An optimizer is given variables, not layers, and a variable's path is no help beyond its last two
parts: those name its layer and itself, and two layers of one model can have the same name.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

# A layer's name, and the places of its variables in the optimizer's list.
Group = tuple[str, list[int]]


def group_by_layer(variables: Sequence[Any]) -> list[Group]:
    groups: list[Group] = []
    for index, variable in enumerate(variables):
        owner = getattr(variable, "path", variable.name).rpartition("/")[0].rpartition("/")[2]
        last, indices = groups[-1] if groups else (None, [])
        if owner != last or variable.name in [variables[i].name for i in indices]:
            groups.append((owner, []))
        groups[-1][1].append(index)
    return groups


@dataclass
class Exclusion:
    """One layer. Keras does not look inside this class, so it saves no weights through it.

    Attributes:
        name: The layer's name.
        layer: The layer itself, if the user gave it. The rest stands in for it in a config.
        shapes: The shapes of its trainable weights.
        place: Which of the layers of that name it is, from 0.
        is_loaded: Whether it comes from a config, which must load even if it is ambiguous.
    """

    name: str
    layer: keras.Layer | None = None
    shapes: list[list[int]] | None = None
    place: int | None = None
    is_loaded: bool = False

    def hint(self) -> dict[str, Any]:
        """What tells the layer from others of its name."""
        shapes = self.shapes if self.layer is None else _shapes(self.layer.trainable_weights)
        return {"shapes": None if shapes is None else list(map(list, shapes)), "place": self.place}

    def find(self, variables: Sequence[Any], groups: list[Group]) -> list[int]:
        """The indices of the layer's weights in `variables`."""
        named = [indices for name, indices in groups if name == self.name]
        own = {id(weight) for weight in self.layer.weights} if self.layer is not None else set()
        indices = [i for group in named for i in group if id(variables[i]) in own]
        if indices:
            self.place = next(n for n, group in enumerate(named) if indices[0] in group)
            return indices
        if len(named) > 1 and not (self.place is not None and self.place < len(named)):
            self.place = self._choose([_shapes(variables[i] for i in g) for g in named])
        return named[self.place if len(named) > 1 and self.place else 0]

    def _choose(self, candidates: list[list[list[int]]]) -> int:
        wanted = self.hint()["shapes"]
        alike = [n for n, shapes in enumerate(candidates) if shapes == wanted]
        if len(alike) == 1:
            return alike[0]
        problem = f"`exclude` names '{self.name}', and {len(candidates)} layers have that name."
        if not self.is_loaded:
            raise ValueError(f"{problem} Pass the model's layer itself, or rename it.")
        warnings.warn(f"{problem} Only the last that fits is left unclipped.", stacklevel=2)
        return max(alike, default=len(candidates) - 1)


def _shapes(weights: Any) -> list[list[int]]:
    return [list(weight.shape) for weight in weights]
