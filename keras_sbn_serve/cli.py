"""The `keras-sbn` command."""

import argparse
import gc
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from keras_sbn_serve.access import TOKEN_VARIABLE, Access
from keras_sbn_serve.batching import Batcher
from keras_sbn_serve.info import describe
from keras_sbn_serve.loading import load
from keras_sbn_serve.models import find_contexts, warm_up

_SERVE = f"""\
Serves a saved .keras or .onnx model over HTTP. An .onnx file needs no Keras backend.

    keras-sbn serve model.keras --state contexts/
    curl localhost:8000/predict -d '{{"inputs": [[0.1, 0.2, 0.3]], "context": "south"}}'

GET /openapi.json describes the routes. GET /contexts/NAME gives a context's profile, and with
--state, PUT, PATCH and DELETE add, update and remove a context. These four need the bearer token
in {TOKEN_VARIABLE}, if that is set, and it must be set unless --host is a loopback address.
"""


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `keras-sbn` command.

    Args:
        argv: The command's arguments, such as `["serve", "model.keras"]`. By default, those of
            the program.
    """
    parser = argparse.ArgumentParser(
        prog="keras-sbn", description="Serves or describes a saved model."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve a model over HTTP",
        description=_SERVE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    info = commands.add_parser("info", help="print a model's inputs, contexts and their rows")
    for command in (serve, info):
        command.add_argument("model", type=Path, help="a .keras or .onnx file")
        command.add_argument(
            "--import",
            action="append",
            default=[],
            dest="modules",
            metavar="MODULE",
            help="a module that defines the model's custom layers; may be repeated",
        )
    _add_flags(serve)
    args = parser.parse_args(argv)
    try:
        if args.command == "serve":
            _serve(args)
        else:
            print(describe(load(args.model, args.modules)))
    except (ImportError, ValueError) as error:
        commands.choices[args.command].error(str(error))


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--state", type=Path, metavar="DIR", help="let clients change contexts, and keep them here")
    add("--fallback", action="store_true", help="predict a name that the server lacks as unknown")
    add("--contexts", nargs="+", default=[], metavar="NAME", help="by id, if the file has no names")
    add("--num-contexts", type=int, help="for an ONNX file whose contexts have no names")
    add("--context-input", metavar="NAME", help="the input that takes the contexts, or 'none'")
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 picks a free one")
    add("--max-bytes", type=int, default=8 * 2**20, help="of a request; default: %(default)s")
    add("--max-rows", type=int, default=1024, help="of a request; default: %(default)s")
    add("--max-contexts", type=int, default=10_000, help="with --state; default: %(default)s")
    add("--batch-size", type=int, default=32, help="most rows run at once; default: %(default)s")
    add("--access-log", action="store_true", help="log every request, at a cost in throughput")


def _serve(args: argparse.Namespace) -> None:
    for flag in ("num_contexts", "max_bytes", "max_rows", "max_contexts", "batch_size"):
        if (value := getattr(args, flag)) is not None and value < 1:
            raise ValueError(f"--{flag.replace('_', '-')} must be at least 1. Received: {value}")
    if not 0 <= args.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535. Received: {args.port}")
    access = Access.from_environment(args.host)
    if args.state and not (access.token or access.is_local):
        raise ValueError(
            f"With --state and --host {args.host!r}, other machines could change the contexts. "
            f"Set the environment variable {TOKEN_VARIABLE} to a secret that clients must send."
        )
    needed = ("starlette", "uvicorn", "httptools", "filelock")
    if missing := [package for package in needed if not find_spec(package)]:
        raise ImportError(f"Serving needs the `serve` extra: pip install {' '.join(missing)}")
    from keras_sbn_serve import connection
    from keras_sbn_serve.app import create_app

    model = load(args.model, args.modules, args.batch_size, args.context_input)
    model.contexts = find_contexts(model, args.context_input, args.contexts, args.num_contexts)
    model.fallback = args.fallback
    if args.fallback and not (
        model.contexts and (model.contexts.by_name_only or model.contexts.names)
    ):
        raise ValueError("--fallback is for names, and this model's contexts have none.")
    batcher, changes = Batcher(model), None
    if args.state:
        if args.model.suffix != ".keras" or not (model.contexts and model.contexts.by_name_only):
            raise ValueError(
                "--state needs a .keras file that holds a `keras_sbn.ContextModel`, since no "
                f"other can adapt. Received: {args.model}"
            )
        from keras_sbn_serve.changes import Changes

        changes = Changes(batcher, args.model, args.state, args.max_contexts)
    batcher.thread.submit(warm_up, model).result()
    app = create_app(batcher, changes, access, args.max_bytes, args.max_rows)
    # Each full collection would otherwise walk the backend's objects, and stall every request.
    gc.freeze()
    connection.run(app, args.host, args.port, args.access_log)
