"""Bytes to values and back: JSON, and NumPy's .npy."""

import io
import json
import math
from typing import Any

import numpy as np

from keras_sbn_serve.contexts import Name
from keras_sbn_serve.limits import MAX_NAME_LENGTH
from keras_sbn_serve.models import Arrays, Spec, count_rows
from keras_sbn_serve.refusal import Refusal

JSON = "application/json"
NPY = "application/x-npy"
# Up to this many bytes, a body takes about a millisecond to read, whatever it holds.
SMALL = 20_000


def is_npy(body: bytes) -> bool:
    """By its first bytes, since `curl --data-binary` calls every body a form."""
    return body.startswith(np.lib.format.MAGIC_PREFIX)


def decode_npy(body: bytes) -> np.ndarray | Arrays:
    """One array, or the fields of a structured one by name."""
    stream = io.BytesIO(body)
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # A damaged header raises errors of half a dozen kinds.
        cause = str(error)[:200]
        raise Refusal(f"The body is not a whole .npy file of numbers: {cause}", 400) from None
    if stream.read(1):
        raise Refusal("The body must hold one .npy array, but goes on after it.", 400)
    return {name: array[name] for name in array.dtype.names} if array.dtype.names else array


def decode_json(body: bytes, specs: list[Spec], max_rows: int) -> Any:
    if body.startswith(b"PK"):
        raise Refusal("The body must be JSON or .npy, not an .npz file: use `np.save`.", 400)
    if len(body) > SMALL:
        _check_lists(body, specs, max_rows)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}", 400) from None


def _check_lists(body: bytes, specs: list[Spec], max_rows: int) -> None:
    """Refuses, unparsed, a body with more lists than a request to this model can have.

    Python spends about 80 bytes on a list that takes two in JSON, and stops all other threads
    while it parses.
    """
    lists = sum(map(body.count, b"[{:"))  # An object's key costs as much as a list.
    spare = 100 + max_rows * MAX_NAME_LENGTH  # A name may hold brackets too.
    per_row, per_byte = 0.0, 0.0
    for spec in specs:
        sizes = [n or 1 for n in spec.shape]
        in_row = sum(math.prod(sizes[:axis]) for axis in range(len(sizes)))
        per_row += math.inf if None in spec.shape[:-1] else in_row
        # A list takes two brackets, and a value a digit and a comma.
        per_byte = max(per_byte, in_row / (2 * in_row + 2 * math.prod(sizes)))
    rule = "`inputs` must have shape " + " and ".join(spec.full_shape for spec in specs)
    if lists > spare + per_byte * len(body):
        raise Refusal(f"{rule}. Received: {lists} lists, and too few values to fill them")
    if lists > spare + per_row * max_rows:
        raise Refusal(
            f"Send at most {max_rows} rows (--max-rows). {rule}. Received: {lists} lists", 413
        )


def encode(outputs: Arrays, lacking: list[Name], media_type: str) -> bytes:
    """The answer to a prediction. In .npy, several outputs are the fields of a structured array."""
    if media_type == JSON:
        lists = {name: y.tolist() for name, y in outputs.items()}
        answer = {"outputs": lists if len(lists) > 1 else lists.popitem()[1]}
        answer |= {"fallback": lacking} if lacking else {}
        return json.dumps(answer, separators=(",", ":")).encode()
    # NumPy by itself cannot read bfloat16.
    outputs = {k: y if y.dtype.kind in "biuf" else y.astype("float32") for k, y in outputs.items()}
    if len(outputs) == 1:
        (array,) = outputs.values()
    else:
        fields = [(name, y.dtype, y.shape[1:]) for name, y in outputs.items()]
        array = np.empty(count_rows(outputs), fields)
        for name, y in outputs.items():
            array[name] = y
    return encode_npy(array)


def encode_npy(array: np.ndarray) -> bytes:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()
