"""The snippets of the manual and the docstrings run, and the manual's links lead somewhere."""

import inspect
import re
import textwrap
from pathlib import Path

import keras
import pytest

import keras_sbn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = (keras_sbn, keras_sbn.models, keras_sbn.datasets, keras_sbn.federated)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
LAYERS = [
    name
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind) and issubclass(kind, keras.Layer) and not issubclass(kind, keras.Model)
]


def snippets(text):
    """The `python` blocks."""
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]


def run(name, blocks):
    namespace = {"__name__": "snippet"}
    for number, block in enumerate(blocks):
        exec(compile(block, f"{name}, snippet {number}", "exec"), namespace)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        # The README's snippets run on every backend.
        pytest.param(p, id=p.name, marks=[] if p == PAGES[0] else pytest.mark.one_backend)
        for p in PAGES
        if snippets(p.read_text("utf-8"))
    ],
)
def test_snippets_run(page):
    run(page.name, snippets(page.read_text("utf-8")))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name):
    _, _, example = inspect.cleandoc(PUBLIC[name].__doc__).partition("\nExample:\n")
    blocks = snippets(example)
    assert name.rpartition(".")[2] in "".join(blocks), f"{name} has no example that uses it"
    run(name, blocks)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_documents_its_call_arguments_and_its_source(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    section = re.search(r"^Call arguments:\n((?: .*\n)+)", text + "\n", re.MULTILINE)
    assert section and re.search(r"^References?:$", text, re.MULTILINE)
    arguments = list(inspect.signature(PUBLIC[name].call).parameters)[1:]
    assert set(arguments) <= set(re.findall(r"^    (\w+):", section[1], re.MULTILINE))


@pytest.mark.one_backend
@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor and path.name != "reference.md":  # `mkdocs build` checks its generated anchors
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.one_backend
def test_every_page_and_public_module_is_listed():
    readme, reference = (path.read_text("utf-8") for path in (PAGES[0], ROOT / "docs/reference.md"))
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    modules = (*MODULES, keras_sbn.layers, keras_sbn.callbacks, keras_sbn.optimizers)
    assert [m.__name__ for m in modules if f"::: {m.__name__}\n" not in reference] == []
    # mkdocstrings takes a function that is named like its module for that module, and omits it.
    shadowed = [name for name, value in PUBLIC.items() if value.__module__ == name]
    assert [name for name in shadowed if f"::: {name}." not in reference] == []
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in readme
