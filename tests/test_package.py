"""The package's layout, and what importing it does."""

import ast
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import pytest

import keras_sbn
from keras_sbn.extras import import_extra
from tests.running import BACKEND

PACKAGE = Path(keras_sbn.__file__).parent
TIERS = [
    *("arguments extras", "datasets", "ops", "runtime", "layers optimizers", "graph", "contexts"),
    *("statistics", "surgery", "callbacks models", "adaptation", "federated evaluation adamatch"),
]
LEVELS = {part: level for level, tier in enumerate(TIERS) for part in tier.split()}
FRAMEWORKS = {"jax", "tensorflow", "torch"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.glob("*/**/*.py"):
        part = path.relative_to(PACKAGE).parts[0]
        for top, *rest in imports(path):
            assert top != "keras_sbn_serve", path
            if top == "keras_sbn" and rest[0] != part:
                assert LEVELS[rest[0]] < LEVELS[part], (path, rest)
                assert part != "graph" or rest[0] in ("arguments", "ops", "runtime"), (path, rest)


def sources(*left_out):
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    return [PACKAGE / path for path in paths if not path.as_posix().startswith(left_out)]


def test_few_modules_name_a_backend():
    allowed = ["ops/backend", "runtime/", "layers/sbn/"]
    allowed += [f"federated/{name}" for name in ("epochs", "seeding", "hidden_state", "gpu_memory")]
    for path in sources(*allowed, "adamatch/views", "adamatch/zipped"):
        assert not FRAMEWORKS & {top for top, *_ in imports(path)}, path
        assert "backend.backend()" not in path.read_text(), path


def test_only_internals_reads_private_attributes_of_other_packages():
    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in sources()}
    nodes = [node for tree in trees.values() for node in tree]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {"_replace", "_asdict", "_fields"}  # A named tuple's are public.
    for path in sources("runtime/internals.py"):
        stored = [n for n in trees[path] if isinstance(getattr(n, "ctx", None), ast.Store)]
        ours |= {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}
    for path in sources("runtime/internals.py"):
        used = {node.attr for node in trees[path] if isinstance(node, ast.Attribute)}
        private = {name for name in used if re.fullmatch(r"_[^_].*|__internal__", name)}
        assert not private - ours, path


def test_public_layers_are_registered():
    classes = [
        v for v in vars(keras_sbn).values() if isinstance(v, type) and issubclass(v, keras.Layer)
    ]
    assert classes
    for layer in classes:
        assert keras.saving.get_registered_object(f"keras_sbn>{layer.__name__}") is layer


@pytest.mark.parametrize(
    ("module", "base"),
    [
        (keras_sbn.layers, keras.Layer),
        (keras_sbn.callbacks, keras.callbacks.Callback),
        (keras_sbn.optimizers, keras.Optimizer),
    ],
)
def test_classes_are_also_found_where_keras_keeps_theirs(module, base):
    classes = {name: v for name, v in vars(keras_sbn).items() if isinstance(v, type)}
    wanted = {n: v for n, v in classes.items() if issubclass(v, base) and not hasattr(v, "fit")}
    assert {name: getattr(module, name) for name in module.__all__} == wanted


def test_a_missing_backend_is_explained():
    missing = [name for name in sorted(FRAMEWORKS) if not find_spec(name)]
    if not missing:
        pytest.skip("every backend is installed")
    done = subprocess.run(
        [sys.executable, "-c", "import keras_sbn"],
        cwd=PACKAGE.parent,
        env={**os.environ, "KERAS_BACKEND": missing[0]},
        capture_output=True,
        text=True,
    )
    message = done.stderr.splitlines()[-1]
    assert f"{missing[0]} backend, which is not installed" in message
    assert "KERAS_BACKEND=" in message
    assert BACKEND in message


def test_a_missing_optional_package_names_its_extra():
    with pytest.raises(ImportError, match=r"no_such_module.*`plot` extra"):
        import_extra("no_such_module", "plot")
