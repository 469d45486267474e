"""Serves a saved .keras or .onnx model over HTTP.

    python examples/serve.py model.keras --contexts north south
    curl localhost:8000/predict -d '{"inputs": [[0.1, 0.2, 0.3]], "context": "south"}'

An ONNX file is served without Keras. docs/serving.md describes requests and answers.
"""

import argparse
import asyncio
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

try:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse
    from starlette.requests import ClientDisconnect
except ModuleNotFoundError as error:
    sys.exit(f'{error}. Serving needs the `serve` extra: pip install ".[serve]"')

import numpy as np
from serve_models import Contexts, Model, find_contexts, load, warm_up
from serve_requests import Refusal, read_request


def create_app(model: Model, contexts: Contexts | None, max_bytes: int, max_rows: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Keras models are not thread-safe. Only the model queues here, so a refusal never waits for it.
    model_thread = ThreadPoolExecutor(max_workers=1)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> JSONResponse:
        return JSONResponse({"detail": str(refusal)}, refusal.status)

    @app.get("/")
    async def describe() -> dict[str, Any]:
        return {
            "inputs": {
                name: {"shape": [None, *spec.shape], "dtype": spec.dtype.name}
                for name, spec in model.data_inputs(contexts).items()
            },
            "num_contexts": contexts.size if contexts else None,
            "context_names": contexts.names if contexts else [],
            "max_bytes": max_bytes,
            "max_rows": max_rows,
        }

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        body = await read_body(request, max_bytes)
        inputs = await run_in_threadpool(read_request, body, model, contexts, max_rows)
        return await asyncio.wrap_future(model_thread.submit(answer, model, inputs))

    return app


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"The body must be at most {max_bytes} bytes (--max-bytes). Send fewer rows."
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise Refusal(too_large, 413)
    body = bytearray()
    try:
        async for chunk in request.stream():  # A chunked body does not state its size.
            body += chunk
            if len(body) > max_bytes:
                raise Refusal(too_large, 413)
    except ClientDisconnect:
        raise Refusal("The connection closed before the body ended.", 400) from None
    return bytes(body)


def answer(model: Model, inputs: dict[str, np.ndarray]) -> JSONResponse:
    try:
        outputs = model.predict(inputs)
    except Exception as error:  # Such as an image too small for a model that takes any size.
        logging.getLogger("uvicorn.error").exception("The model failed on a request")
        shapes = {name: x.shape for name, x in inputs.items()}
        raise Refusal(
            f"The model raised {type(error).__name__} on inputs of shapes {shapes}. "
            "The server's log has the details."
        ) from error
    for y in outputs.values():
        if len(bad := np.argwhere(~np.isfinite(y))):
            raise Refusal(
                f"The model's output for row {bad[0, 0]} is not finite, which JSON cannot hold. "
                "Are that row's values in the range that the model was trained on?"
            )
    lists = {name: y.tolist() for name, y in outputs.items()}
    return JSONResponse({"outputs": lists if len(lists) > 1 else lists.popitem()[1]})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path, help="a .keras or .onnx file")
    add("--contexts", nargs="+", default=[], metavar="NAME", help="names, in the order of the ids")
    add("--num-contexts", type=int, help="for an ONNX file whose contexts have no names")
    add("--context-input", metavar="NAME", help="the input that takes the ids, or 'none'")
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 picks a free one")
    add("--max-bytes", type=int, default=8 * 2**20, help="of a request; default: %(default)s")
    add("--max-rows", type=int, default=1024, help="of a request; default: %(default)s")
    add("--batch-size", type=int, default=32, help="most rows run at once; default: %(default)s")
    args = parser.parse_args(argv)
    for flag in ("num_contexts", "max_bytes", "max_rows", "batch_size"):
        if (value := getattr(args, flag)) is not None and value < 1:
            parser.error(f"--{flag.replace('_', '-')} must be at least 1. Received: {value}")
    if not 0 <= args.port < 2**16:
        parser.error(f"--port must be from 0 to 65535. Received: {args.port}")

    try:
        model = load(args.model, args.batch_size)
        contexts = find_contexts(model, args.context_input, args.contexts, args.num_contexts)
        warm_up(model, contexts)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    app = create_app(model, contexts, args.max_bytes, args.max_rows)
    uvicorn.run(app, host=args.host, port=args.port)


if __name__ == "__main__":
    main()
