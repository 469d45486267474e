# /// script
# dependencies = ["nox>=2026.10.20", "uv"]
# ///
"""Every check: `nox -j 2` runs them all, and `nox -s "tests(jax)" -- -k mask` a part."""

import os
import shutil
from pathlib import Path

import nox

nox.options.reuse_venv = "yes"
nox.options.allow_parallel = True
# uv unpacks each package once, however many sessions install it.
nox.options.default_venv_backend = "uv"

ROOT = Path(__file__).parent
TORCH = "torch==2.13.0"
# Each backend is tested without the other two, so that a stray import fails. Sessions start in
# the order of this file, so the longest come first.
BACKENDS = {
    "tensorflow": ["-e.[tensorflow,datasets]", "tf2onnx", "ai-edge-litert"],
    "jax": ["-e.[jax,flower]", "jax2onnx"],
    "torch": ["-e.[torch]", TORCH, "onnxscript", "pyriemann>=0.12"],
}
# torch's default build for Linux has CUDA already.
CUDA = {"jax": ["jax[cuda12]"], "tensorflow": ["tensorflow[and-cuda]"], "torch": []}
# The markers that each backend leaves to the others; pyproject.toml explains them.
LEFT_OUT = {
    "jax": "several_backends or one_backend",
    "tensorflow": "several_backends or one_backend or flower",
    "torch": "several_backends or flower",
}
# What `quick` leaves out.
SLOW = ["examples", "serving", "test_docs.py", "test_benchmarks.py", "test_export.py"]
SLOW += ["*replicas.py", "*test_flower*", "*test_checkpoint.py", "*test_applications.py"]
TEST_TOOLS = ["-e.[onnx,plot,serve]", "pytest", "pytest-xdist", "httpx", "pandas"]
TEST_TOOLS += ["openapi-spec-validator"]
DOCS_TOOLS = ["mkdocs~=1.6", "mkdocs-material~=9.8", "mkdocstrings-python~=2.0"]
# The floors of pyproject.toml. torch's is not among them.
OLDEST = [
    "keras==3.13.2",
    "jax==0.7.2",
    "tensorflow==2.20.*",
    "scikit-learn==1.6.*",
    "pillow==11.0",
]


def install(session: nox.Session, *packages: str) -> None:
    # Only the modules that get imported are compiled, and only once.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if (
        TORCH in packages
    ):  # pip takes the build that its settings point to, where uv would take CUDA's.
        session.install("pip")
        session.run_install("pip", "install", "-q", "--no-compile", TORCH)
    session.install(*packages)


def pytest(session: nox.Session, backend: str, *arguments: str) -> None:
    """Runs pytest. Tests that build the same model share its compiled JAX programs."""
    session.env["KERAS_BACKEND"], session.env["OMP_NUM_THREADS"] = backend, "1"
    session.env["JAX_COMPILATION_CACHE_DIR"] = str(session.cache_dir.resolve() / "jax")
    session.env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    session.run("pytest", "-q", *arguments)


@nox.session
@nox.parametrize("backend", list(BACKENDS), ids=list(BACKENDS))
def tests(session: nox.Session, backend: str) -> None:
    """The tests on one backend. Their times go to build/<backend>.xml."""
    install(session, *BACKENDS[backend], *TEST_TOOLS)
    # Half the cores, since two sessions run at once.
    count = min((os.cpu_count() or 1) // 2, 4)
    options = ["-n", str(count if count > 1 else 0), "--dist=loadfile"]
    options += [f"--junitxml=build/{backend}.xml"]
    pytest(session, backend, "-m", f"not ({LEFT_OUT[backend]})", *options, *session.posargs)


@nox.session
def oldest(session: nox.Session) -> None:
    """A part of the tests on the oldest versions, where keras-cv and keras-hub still import."""
    install(session, "-e.[keras-cv]", *OLDEST, "keras-hub", "pytest")
    session.run("python", "-c", "import keras_cv, keras_hub")  # or their tests would be skipped
    zipped = "tests/adamatch/test_forms.py::test_zipped_sources_train_their_own_contexts"
    pytest(session, "jax", "tests/test_oldest.py", "tests/runtime/test_internals.py", zipped)
    add_ons = ["tests/adamatch/test_keras_cv.py", "tests/surgery/test_keras_hub.py"]
    pytest(session, "tensorflow", "tests/test_oldest.py", *add_ons)


@nox.session
def interop(session: nox.Session) -> None:
    """Installs from git and from a wheel, serves from that, and tests with two frameworks."""
    scratch = Path(session.create_tmp()).resolve()
    shutil.rmtree(scratch / "dist", ignore_errors=True)
    session.run("uv", "build", "--quiet", "--wheel", "--out-dir", str(scratch / "dist"))
    (wheel,) = (scratch / "dist").glob("*.whl")
    sources = [f"git+{ROOT.resolve().as_uri()}"] * (ROOT / ".git").exists() + [str(wheel)]
    install(session, "-e.[jax,tensorflow]", *TEST_TOOLS)
    typed = (
        "import keras_sbn, importlib.resources as r; (r.files(keras_sbn) / 'py.typed').read_text()"
    )
    for source in sources:
        install(session, "--reinstall", "--no-deps", source)
        with session.chdir(scratch):
            session.run("python", "-c", typed, env={"KERAS_BACKEND": "jax"})
    bare = scratch / "without-backend"
    session.run("uv", "venv", "--quiet", "--clear", str(bare))
    install(session, "--python", str(bare), f"{wheel}[serve]")
    session.env["KERAS_SBN_COMMAND"] = str(Path(session.bin).resolve() / "keras-sbn")
    session.env["KERAS_SBN_COMMAND_WITHOUT_BACKEND"] = str(bare / "bin" / "keras-sbn")
    pytest(session, "jax", "tests/serving/test_command.py")
    pytest(session, "jax", "-m", "several_backends", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source, and a strict build of the manual into build/site."""
    install(session, "-e.[plot,serve]", "ruff~=0.17.8", "mypy~=2.5.0", "nox", *DOCS_TOOLS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("mkdocs", "build")


@nox.session(default=False, allow_parallel=False)
@nox.parametrize("backend", list(BACKENDS), ids=list(BACKENDS))
def quick(session: nox.Session, backend: str) -> None:
    """The tests of one backend that run no script, server or second process, on every core."""
    install(session, *BACKENDS[backend], *TEST_TOOLS)
    options = ["-n", "auto", "--maxprocesses=4", "--dist=loadfile"]
    options += [f"--ignore-glob=tests/{pattern}" for pattern in SLOW]
    pytest(session, backend, "-m", f"not ({LEFT_OUT[backend]})", *options, *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark(session: nox.Session) -> None:
    """The table of docs/performance.md."""
    install(session, "-e.[jax,tensorflow,torch]", TORCH, "pyriemann>=0.12")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, allow_parallel=False)
@nox.parametrize("backend", list(BACKENDS), ids=list(BACKENDS))
def gpu(session: nox.Session, backend: str) -> None:
    """Tests and benchmark on a GPU. `-- --short` runs a part, and `--no-venv` installs nothing."""
    if session.venv_backend != "none":
        install(session, *BACKENDS[backend], *CUDA[backend], *TEST_TOOLS)
    session.run("python", "-m", "benchmarks.gpu", "--backends", backend, *session.posargs)
