"""The OpenAPI description of the routes, with the shapes and types of the model being served."""

from typing import Any

import numpy as np

from keras_sbn_serve.bodies import JSON, NPY
from keras_sbn_serve.limits import MAX_NAME_LENGTH
from keras_sbn_serve.models import Model, Spec

Schema = dict[str, Any]

_NAME = {"type": ["string", "integer"]}
_INTEGER, _NUMBER, _STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}
_ENTRY = {
    "name": {"type": ["string", "integer", "null"]},
    "rows": {"type": ["integer", "null"]},
    "stale": {"type": "boolean", "description": "Whether the model was trained since."},
}
_NPY_FILE = {"description": "A NumPy .npy file. Several arrays are the fields of a structured one."}
_REFUSALS = {
    400: "The request is not HTTP, or its body is neither JSON nor .npy.",
    401: "The bearer token is missing or wrong.",
    403: "The server has no token, and the request names another site or comes from afar.",
    404: "No context has this name.",
    409: "The server holds as many contexts as it may.",
    413: "The body has too many bytes or rows.",
    414: "The URL is too long.",
    415: "The body is compressed.",
    422: "A field breaks a rule, or the model cannot take these rows.",
    431: "The headers are too long.",
    507: "The change could not be saved, and was not made.",
}


def openapi(model: Model, max_rows: int, can_change: bool, needs_token: bool) -> Schema:
    inputs = _inputs(model, max_rows)
    paths = {
        "/": {"get": _operation("describe", "The inputs, contexts and limits", _description())},
        "/predict": {"post": _predict(model, inputs)},
        "/contexts": {"get": _operation("list_contexts", "The contexts", _listing())},
    }
    document: Schema = {
        "openapi": "3.1.0",
        "info": {"title": "keras-sbn serve", "version": "1"},
        "paths": paths,
    }
    operations = {"get": _profile()} if model.has_profiles else {}
    operations |= _changes(inputs) if can_change else {}
    if operations:
        paths["/contexts/{name}"] = _one_context(operations, needs_token)
    if operations and needs_token:
        document["components"] = {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}
        }
    return document


def _array(items: Schema, **rules: Any) -> Schema:
    return {"type": "array", "items": items, **rules}


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _response(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {JSON: {"schema": schema}}}


def _refusals(*codes: int) -> Schema:
    return {str(code): _response(_REFUSALS[code], _object({"detail": _STRING})) for code in codes}


def _operation(name: str, summary: str, answer: Schema, *refusals: int) -> Schema:
    refusals = (*refusals, 400, 403, 414, 422, 431)  # Any route may give these.
    responses = {"200": _response("The answer.", answer), **_refusals(*sorted(refusals))}
    return {"operationId": name, "summary": summary, "responses": responses}


def _headers(**meanings: str) -> Schema:
    return {f"SBN-{key}": {"description": x, "schema": _STRING} for key, x in meanings.items()}


def _body(schema: Schema) -> Schema:
    return {"required": True, "content": {JSON: {"schema": schema}, NPY: {"schema": _NPY_FILE}}}


def _query(name: str, items: Schema, description: str) -> Schema:
    return {"name": name, "in": "query", "schema": _array(items), "description": description}


def _rows(spec: Spec, max_rows: int, is_membership: bool) -> Schema:
    schema: Schema = {"type": "boolean"}
    if is_membership:
        schema = {**_NUMBER, "minimum": 0, "description": "A membership. A row's sum is 1."}
    elif spec.dtype.kind == "f":
        largest = float(np.finfo(spec.dtype).max)
        schema = {**_NUMBER, "minimum": -largest, "maximum": largest}
    elif spec.dtype.kind != "b":
        limits = np.iinfo(spec.dtype)
        schema = {**_INTEGER, "minimum": limits.min, "maximum": limits.max}
    for size in reversed(spec.shape):
        schema = (
            _array(schema, minItems=size, maxItems=size) if size else _array(schema, minItems=1)
        )
    return _array(schema, minItems=1, maxItems=max_rows)


def _inputs(model: Model, max_rows: int) -> Schema:
    by_name = {
        name: _rows(spec, max_rows, name in model.memberships)
        for name, spec in model.data_inputs.items()
    }
    if len(by_name) > 1:
        return _object(by_name)
    return {"oneOf": [*by_name.values(), _object(by_name)]}


def _predict(model: Model, inputs: Schema) -> Schema:
    rows = _array({}, description="One entry per row")
    outputs = {"oneOf": [rows, {"type": "object", "additionalProperties": rows}]}
    lacking = _array(_NAME, description="With --fallback: the names predicted as unknown, if any")
    answer = _object({"outputs": outputs}, {"fallback": lacking})
    operation = _operation("predict", "Predict", answer, 413, 415)
    operation["responses"]["200"]["headers"] = _headers(Fallback="The length of `fallback`")
    operation["responses"]["200"]["content"][NPY] = {"schema": _NPY_FILE}
    context: Schema = {"type": "null"}
    if contexts := model.contexts:
        forms: list[Schema] = [{"type": "null", "description": "Unknown"}]
        if contexts.by_name_only:
            forms.append({**_NAME, "description": "A name that GET /contexts lists"})
        else:
            forms.append({**_INTEGER, "minimum": -1, "maximum": len(contexts.entries) - 1})
            names = _STRING if model.fallback else {**_STRING, "enum": contexts.names}
            forms += [names] if contexts.names else []
        context = {"anyOf": [*forms, _array({"anyOf": forms}, description="One entry per row")]}
        operation["parameters"] = [
            _query("context", _STRING, "In place of the body's: once, or once per row.")
        ]
    operation["requestBody"] = _body(_object({"inputs": inputs}, {"context": context}))
    return operation


def _description() -> Schema:
    size = {"type": ["integer", "null"]}
    spec = _object({"shape": _array(size), "dtype": _STRING})
    return _object(
        {
            "inputs": {"type": "object", "additionalProperties": spec},
            "num_contexts": size,
            "context_names": _array(_NAME),
            "max_bytes": _INTEGER,
            "max_rows": _INTEGER,
            "max_head_bytes": _INTEGER,
            "max_contexts": size,
        }
    )


def _listing() -> Schema:
    return _object({"contexts": _array(_object(_ENTRY))})


def _one_context(operations: Schema, needs_token: bool) -> Schema:
    for operation in operations.values() if needs_token else ():
        operation["security"] = [{"token": []}]
        operation["responses"] |= _refusals(401)
    name = {**_STRING, "minLength": 1, "maxLength": MAX_NAME_LENGTH}
    parameter = {"name": "name", "in": "path", "required": True, "schema": name}
    return {"parameters": [parameter], **operations}


def _profile() -> Schema:
    answer = _object({**_ENTRY, "version": _STRING, "profile": _array(_NUMBER)})
    operation = _operation("profile", "A context's profile; -1 names the pooled one", answer, 404)
    operation["responses"]["200"]["content"][NPY] = {"schema": _NPY_FILE}
    operation["responses"]["200"]["headers"] = _headers(
        **{key.title(): f"With .npy: `{key}`" for key in ("rows", "stale", "version")}
    )
    return operation


def _changes(inputs: Schema) -> Schema:
    numbers = {**_array(_NUMBER), "type": ["array", "null"]}
    number = {"type": ["number", "null"]}
    report = _object(
        {
            "context": _NAME,
            "rows": _INTEGER,
            "class_mix": numbers,
            "shift": _NUMBER,
            "warnings": _array(_STRING),
        },
        {"confidence": number, "usual_confidence": numbers, "label_accuracy": number},
    )
    classes = _array(_NUMBER, description="One class per row, or -1 for none")
    labels = {"anyOf": [classes, _array(_array(_NUMBER)), {"type": "null"}]}
    request = {
        "requestBody": _body(_object({"inputs": inputs}, {"labels": labels})),
        "parameters": [_query("labels", _NUMBER, "In place of the body's: once per row.")],
    }
    refusals = 409, 413, 415, 507
    put = _operation("adapt", "Add a context, or measure it afresh", report, *refusals)
    patch = _operation("update", "Show a context, new or not, a few more rows", report, *refusals)
    delete = _operation("remove", "Forget a context", _object({"removed": _NAME}), 404, 507)
    return {"put": put | request, "patch": patch | request, "delete": delete}
