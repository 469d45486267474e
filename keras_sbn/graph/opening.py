"""Which models are rebuilt step by step, and which are copied whole and edited inside."""

import keras
from keras import tree
from keras.layers import Layer

from keras_sbn.graph.copying import unbuilt_copy
from keras_sbn.graph.finding import is_stock, sublayers
from keras_sbn.graph.inputs import input_specs
from keras_sbn.graph.steps import Graph, Step, is_graph, optional_inputs, substitute, trace


def opens(model: Layer) -> bool:
    """Whether `model` is a graph that, as a plain one, would still load as well as it does.

    A subclass that makes its layers in its constructor loads without their configs, so these may
    be wrong, as keras-hub's often are, or their classes unregistered.
    """
    if not is_graph(model):
        return False
    try:
        if is_stock(type(model)) or "layers" in model.get_config():
            return True
    except NotImplementedError:
        return True
    custom = [x for x in model.layers if not is_stock(type(x)) and not is_graph(x)]
    if _is_registered(model) and not all(map(_is_registered, custom)):
        return False
    return all(map(_survives_its_config, custom))


def hidden_layers(model: Layer) -> set[Layer]:
    """The layers in `model` that some `call` other than a graph's may call."""
    if not opens(model):
        return set(sublayers(model))
    return set().union(*map(hidden_layers, model.layers))


def as_graph(model: keras.Model) -> Graph:
    """The steps of a model that opens; for any other, one step that calls it."""
    if opens(model):
        return trace(model)
    inputs = input_specs(model)
    outputs = model.compute_output_spec(inputs)
    steps = [Step(model, (inputs,), {}, tree.flatten(outputs))]
    # Losses and metrics find an output by its layer's name.
    names = getattr(model, "output_names", [])
    if len(set(names)) == len(steps[0].outputs):
        renamed = {id(x): keras.KerasTensor(()) for x in steps[0].outputs}
        for name, x in zip(names, steps[0].outputs, strict=True):
            identity = keras.layers.Identity(name=name, autocast=False)
            steps.append(Step(identity, (x,), {}, [renamed[id(x)]]))
        outputs = substitute(outputs, renamed)
    return Graph(inputs, steps, outputs, optional_inputs(model))


def _is_registered(layer: Layer) -> bool:
    return keras.saving.get_registered_name(type(layer)) != type(layer).__name__


def _survives_its_config(layer: Layer) -> bool:
    try:
        twin = vars(unbuilt_copy(layer))
    except Exception:
        return False
    return all(
        twin.get(name, value) == value
        for name, value in vars(layer).items()
        if name != "built" and name[0] != "_" and isinstance(value, bool | int | float | str)
    )
