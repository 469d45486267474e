"""Every check: `nox -j 2` runs them all, and `nox -s "tests(jax)" -- -k mask` a part."""

import os
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2026.10.20"
nox.options.reuse_venv = "yes"
nox.options.allow_parallel = True

ROOT = Path(__file__).parent
# Each backend is tested without the other two, so that a stray import fails.
BACKENDS = {
    "jax": [".[jax,flower]", "jax2onnx"],
    "tensorflow": [".[tensorflow,datasets]", "tf2onnx", "ai-edge-litert"],
    "torch": [".[torch]", "torch==2.13.0", "onnxscript"],
}
# torch's default build for Linux has CUDA already.
CUDA = {"jax": ["jax[cuda12]"], "tensorflow": ["tensorflow[and-cuda]"], "torch": []}
# The markers that each backend leaves to the others; pyproject.toml explains them.
LEFT_OUT = {
    "jax": "several_backends or one_backend",
    "tensorflow": "several_backends or one_backend or flower",
    "torch": "several_backends or flower",
}
# Most of a JAX test's time goes into machine code for tensors too small to gain from it.
TEST_ENV = {"OMP_NUM_THREADS": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
TEST_TOOLS = [".[onnx,plot,serve]", "pytest", "pytest-xdist", "httpx", "pillow", "pandas"]
TEST_TOOLS += ["openapi-spec-validator"]
DOCS_TOOLS = ["mkdocs~=1.6", "mkdocs-material~=9.8", "mkdocstrings-python~=2.0"]


def install(session: nox.Session, *packages: str) -> None:
    # Compiling just the modules that get imported saves minutes.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *packages)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and a strict build of the manual into build/site."""
    install(session, ".[plot,serve]", "ruff~=0.17.8", "mypy~=2.5.0", "nox", *DOCS_TOOLS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("mkdocs", "build")


@nox.session
@nox.parametrize("backend", list(BACKENDS), ids=list(BACKENDS))
def tests(session: nox.Session, backend: str) -> None:
    """The tests on one backend."""
    install(session, *BACKENDS[backend], *TEST_TOOLS)
    # Half the cores, since two sessions run at once.
    count = min((os.cpu_count() or 1) // 2, 4)
    workers = ["-n", str(count if count > 1 else 0), "--dist", "loadfile"]
    session.run(
        *("pytest", "-q", "-m", f"not ({LEFT_OUT[backend]})", *workers, *session.posargs),
        env={"KERAS_BACKEND": backend, **TEST_ENV},
    )


@nox.session
def interop(session: nox.Session) -> None:
    """Installs from git and from a wheel, serves from that, and tests with two frameworks."""
    scratch = Path(session.create_tmp()).resolve()
    shutil.rmtree(scratch / "dist", ignore_errors=True)
    session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(scratch / "dist"), ".")
    (wheel,) = (scratch / "dist").glob("*.whl")
    sources = [f"git+{ROOT.resolve().as_uri()}"] * (ROOT / ".git").exists() + [str(wheel)]
    install(session, ".[jax,tensorflow]", *TEST_TOOLS)
    session.env["KERAS_BACKEND"] = "jax"
    typed = (
        "import keras_sbn, importlib.resources as r; (r.files(keras_sbn) / 'py.typed').read_text()"
    )
    for source in sources:
        install(session, "--force-reinstall", "--no-deps", source)
        with session.chdir(scratch):
            session.run("python", "-c", typed)
    bare = scratch / "without-backend"
    session.run("python", "-m", "venv", "--clear", "--without-pip", str(bare))
    session.run("pip", "--python", str(bare), "install", "-q", "--no-compile", f"{wheel}[serve]")
    commands = {
        "KERAS_SBN_COMMAND": str(Path(session.bin).resolve() / "keras-sbn"),
        "KERAS_SBN_COMMAND_WITHOUT_BACKEND": str(bare / Path(session.bin).name / "keras-sbn"),
    }
    session.run("pytest", "-q", "tests/serving/test_command.py", env={**commands, **TEST_ENV})
    session.run("pytest", "-q", "-m", "several_backends", *session.posargs)


@nox.session
def oldest(session: nox.Session) -> None:
    """Our oldest Keras, which is also the newest that keras-cv and keras-hub import on."""
    install(session, ".[keras-cv]", "keras~=3.15.0", "keras-hub~=0.32.0", "pytest")
    session.run("python", "-c", "import keras_cv, keras_hub")  # or their tests would be skipped
    tests = session.posargs or [
        *("tests/adamatch", "tests/layers/sbn/test_equations.py"),
        # Keras 3.15 cannot read the config of the stock loss that 3.16 wrote into the other files.
        "tests/saved/test_saved_models.py::test_format_1",
        *("tests/surgery/test_keras_hub.py", "tests/graph", "tests/runtime/test_internals.py"),
        *("tests/surgery/test_convert.py", "-m", "not (several_backends or one_backend)"),
    ]
    session.run("pytest", "-q", *tests, env={"KERAS_BACKEND": "tensorflow", **TEST_ENV})


@nox.session(default=False, allow_parallel=False)
def benchmark(session: nox.Session) -> None:
    """The table of docs/performance.md."""
    install(session, ".[jax,tensorflow,torch]", "torch==2.13.0")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, allow_parallel=False)
@nox.parametrize("backend", list(BACKENDS), ids=list(BACKENDS))
def gpu(session: nox.Session, backend: str) -> None:
    """Tests and benchmark on a GPU. `-- --short` runs a part, and `--no-venv` installs nothing."""
    if session.venv_backend != "none":
        install(session, *BACKENDS[backend], *CUDA[backend], *TEST_TOOLS)
    session.run("python", "-m", "benchmarks.gpu", "--backends", backend, *session.posargs)
