"""Loosens a tool's schema into one that providers take. Calls are checked against the real one."""

from typing import Any

from moot.kit import dumps

_COMBINERS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_TOP = (*_COMBINERS, "not", "enum", "const")
_TABLES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("default", "const", "enum", "examples")


def acceptable(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a plain object's schema, in which every array has `items`."""
    flat = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP}
    if rules := {key: schema[key] for key in _NOT_AT_THE_TOP if key in schema}:
        flat["properties"], required = _fields(schema, schema, frozenset())
        flat["required"] = sorted(required & flat["properties"].keys())
        note = f"The arguments must also fit this schema: {dumps(rules).decode()}"
        flat["description"] = f"{flat.get('description', '')} {note}".strip()
    loosened: dict[str, Any] = _with_items({**flat, "type": "object"})
    return loosened


def _fields(
    schema: Any, root: dict[str, Any], seen: frozenset[str]
) -> tuple[dict[str, Any], set[str]]:
    """Return the properties that any branch has, and the names that every valid value needs."""
    if not isinstance(schema, dict):
        return {}, set()
    properties, required = dict(schema.get("properties") or {}), set(schema.get("required") or ())
    groups = [[branch] for branch in schema.get("allOf") or ()]
    groups += [schema[key] for key in ("anyOf", "oneOf") if schema.get(key)]
    if (reference := schema.get("$ref")) and reference not in seen:
        groups.append([_referred(reference, root)])
        seen |= {reference}
    for group in groups:
        branches = [_fields(branch, root, seen) for branch in group]
        required |= set.intersection(*(names for _, names in branches))
        choices: dict[str, list[Any]] = {}
        for name, shape in (item for fields, _ in branches for item in fields.items()):
            if shape not in choices.setdefault(name, []):
                choices[name].append(shape)
        for name, shapes in choices.items():
            properties.setdefault(name, shapes[0] if len(shapes) == 1 else {"anyOf": shapes})
    return properties, required


def _referred(reference: str, root: dict[str, Any]) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _with_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_with_items, schema)]
    if not isinstance(schema, dict):
        return schema
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _TABLES and isinstance(value, dict):
            copy[key] = {name: _with_items(each) for name, each in value.items()}
        else:
            copy[key] = value if key in _VALUES else _with_items(value)
    kind = copy.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):
        if isinstance(copy.get("items"), list):  # Draft 7 writes a tuple this way.
            copy["prefixItems"] = copy.pop("items")
        if not isinstance(copy.get("items"), dict):
            copy["items"] = {}
    return copy
