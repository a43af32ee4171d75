"""Reads a card's security schemes and requirements into their 1.0 form.

The rule here is to fail closed: whatever hints at authentication and cannot be understood
becomes a requirement for a bearer token, never no requirement.
"""

from typing import Any, TypeAlias

from moot.protocol.cards.fields import Fields, as_text, fold, is_empty, shown

Json: TypeAlias = dict[str, Any]

# 0.3's `type`, and the field that wraps the same scheme in 1.0.
WRAPPERS = {
    "apiKey": "apiKeySecurityScheme",
    "http": "httpAuthSecurityScheme",
    "oauth2": "oauth2SecurityScheme",
    "openIdConnect": "openIdConnectSecurityScheme",
    "mutualTLS": "mtlsSecurityScheme",
}
# 1.0 holds one flow: the safest comes first. Each has the URLs that it needs.
_FLOWS = {
    "authorizationCode": ("authorizationUrl", "tokenUrl"),
    "clientCredentials": ("tokenUrl",),
    "deviceCode": ("deviceAuthorizationUrl", "tokenUrl"),
    "implicit": ("authorizationUrl",),
    "password": ("tokenUrl",),
}
_TYPE_HINTS = {
    "apiKey": ("apikey",),
    "oauth2": ("oauth",),
    "openIdConnect": ("openid", "oidc"),
    "mutualTLS": ("mutualtls", "mtls"),
    "http": ("http", "bearer", "basic", "digest", "jwt"),
}
_OPEN = ("none", "public", "anonymous", "noauth", "open")
_OLDER_KEYS = (
    *("authentication", "auth", "authSchemes", "authenticationSchemes", "authType"),
    *("authRequired", "requiresAuth", "requiresAuthentication", "authorization"),
)
_PARTS = (
    *("capabilities", "supportedinterfaces", "additionalinterfaces", "interfaces"),
    *("endpoint", "endpoints", "api", "a2a"),
)
_UNKNOWN = "unknown"


class Security:
    """The schemes of one card. Reading a requirement declares those that it names and lacks."""

    def __init__(self, card: Fields) -> None:
        self.schemes: dict[str, Json] = {}
        declared = card.get("securitySchemes") or {}
        if not isinstance(declared, dict) or isinstance(declared.get("type"), str):
            card.warn("securitySchemes", "not a map of names to schemes; converted")
            declared = {_label(item): item for item in _as_list(declared)}
        for name, value in declared.items():
            self._declare(card, name or _UNKNOWN, value)

    def requirements(self, owner: Fields) -> list[Json]:
        """The alternatives, any one of which admits a caller to the card or skill `owner`."""
        for name in ("securityRequirements", "security"):
            if (value := owner.get(name)) is not None:
                if not isinstance(value, list):
                    owner.warn(name, "not a list; converted")
                found = [self._alternative(owner, name, item) for item in _as_list(value)]
                return [_requirement(needs) for needs in found]
        return [_requirement(needs) for needs in self._older(owner)]

    def misplaced(self, card: Fields) -> list[Json]:
        """The requirements of a card that has none of its own, but some in one of its parts."""
        for key, value in card.values.items():
            for part in _as_list(value) if fold(key) in _PARTS else ():
                if not isinstance(part, dict):
                    continue
                if found := self.requirements(card.child(shown(key), part)):
                    card.warn(shown(key), "states a security requirement; applied it to the card")
                    return found
        return []

    def _declare(self, owner: Fields, name: str, value: Any) -> None:
        values = value if isinstance(value, dict) else {"type": as_text(value)}
        fields = Fields(values, f"securitySchemes.{shown(name)}", owner.warnings)
        self.schemes[name] = _scheme(fields, name)

    def _alternative(self, owner: Fields, field: str, item: Any) -> dict[str, list[str]]:
        if item == {} or item == {"schemes": {}}:
            return {}  # The one way in which A2A says that anonymous callers are welcome.
        wrapped = isinstance(item, dict) and "schemes" in item
        if wrapped and "schemes" in self.schemes:  # 0.3 would give that scheme a list of scopes.
            wrapped = isinstance(item["schemes"], dict)
        needs = item["schemes"] if wrapped else item
        if isinstance(needs, dict) and isinstance(needs.get("type"), str):
            owner.warn(field, "holds a scheme in place of a requirement; read as required")
            return {self._inline(owner, needs): []}
        modern = field == "securityRequirements"
        if wrapped != modern or not _well_formed(needs, modern):
            owner.warn(field, "not in the specification's form; read as requiring authentication")
        if not isinstance(needs, dict):
            needs = {as_text(name): [] for name in _as_list(needs)}
        found = {name or _UNKNOWN: _scopes(scopes) for name, scopes in needs.items()}
        for name in found or [_UNKNOWN]:
            if name not in self.schemes:
                owner.warn(field, f"names the scheme {shown(name)}, which is not declared; added")
                self._declare(owner, name, needs.get(name))
        return found or {_UNKNOWN: []}

    def _older(self, owner: Fields) -> list[dict[str, list[str]]]:
        """The `authentication` field of the first A2A drafts, and its look-alikes."""
        key = next((key for key in _OLDER_KEYS if _set(owner, key)), None)
        if key is None:
            return []
        value = owner.get(key)
        owner.warn(key, "not a field of A2A 1.0; converted to securityRequirements")
        optional = isinstance(value, dict) and value.get("required") is False
        if isinstance(value, dict):
            value = next((value[k] for k in ("schemes", "methods", "types") if k in value), value)
        found: list[dict[str, list[str]]] = [
            {} if fold(_label(item)) in _OPEN else {self._inline(owner, item): []}
            for item in _as_list(value)
            if item != {"required": False}
        ]
        if not found and not optional and _has_more(owner.get(key)):
            found = [{self._inline(owner, None): []}]
        return found + [{}] * optional if any(found) else []

    def _inline(self, owner: Fields, value: Any) -> str:
        name = _label(value)
        if name not in self.schemes:
            self._declare(owner, name, value)
        return name


def _set(owner: Fields, key: str) -> bool:
    return owner.has(key) and owner.values.get(key) is not False


def _has_more(value: Any) -> bool:
    return not isinstance(value, dict) or not all(map(is_empty, value.values()))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _label(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("id") or value.get("type") or value.get("scheme") or value.get("name")
    return as_text(value) or _UNKNOWN


def _well_formed(needs: Any, modern: bool) -> bool:
    if not isinstance(needs, dict) or not needs:
        return False
    for scopes in needs.values():
        if modern:
            if not isinstance(scopes, dict) or scopes.keys() - {"list"}:
                return False
            scopes = scopes.get("list", [])
        if not isinstance(scopes, list) or not all(isinstance(s, str) and s for s in scopes):
            return False
    return True


def _scopes(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = value.get("list") or value.get("scopes") or value.get("values")
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [scope for item in _as_list(value) if (scope := as_text(item))]


def _requirement(needs: dict[str, list[str]]) -> Json:
    schemes = {name: {"list": scopes} if scopes else {} for name, scopes in needs.items()}
    return {"schemes": schemes} if schemes else {}


def _scheme(fields: Fields, name: str) -> Json:
    kind, fields = _unwrapped(_without_case(fields, "scheme"), name)
    body = _body(kind, fields, name)
    if body is None:
        fields.warn("", "incomplete or of an unknown type; read as a bearer token")
        kind, body = "http", {"scheme": "bearer"}
    if description := fields.text("description"):
        body["description"] = description
    return {WRAPPERS[kind]: body}


def _without_case(fields: Fields, oneof: str) -> Fields:
    """The JavaScript SDK's servers write a oneof as `{oneof: {"$case": field, "value": ...}}`."""
    chosen = fields.values.get(oneof)
    if not isinstance(chosen, dict) or "$case" not in chosen:
        return fields
    fields.warn(oneof, "not in the specification's form; converted")
    return fields.child("", {as_text(chosen["$case"]): chosen.get("value")})


def _unwrapped(fields: Fields, name: str) -> tuple[str, Fields]:
    """The scheme's 0.3 type, or "" if nothing tells, and the object that holds its details."""
    for kind, wrapper in WRAPPERS.items():
        inner = fields.get(wrapper) or fields.values.get(wrapper)
        if isinstance(inner, dict):
            return kind, fields.child(wrapper, inner)
    written = fields.text("type")
    if written in WRAPPERS:
        return written, fields
    clues = [written, *fields.values, "oauth" * fields.has("flows"), "apikey" * fields.has("in")]
    for clue in map(fold, [*clues, "http" * fields.has("scheme"), name]):
        for kind, hints in _TYPE_HINTS.items():
            if any(hint in clue for hint in hints):
                fields.warn("type", f"{shown(written) if written else 'missing;'} read as {kind}")
                return kind, fields
    return "", fields


def _body(kind: str, fields: Fields, name: str) -> Json | None:
    if kind == "apiKey":
        keys = ("in", "location") if "type" in fields.values else ("location", "in")
        location = _or_guess(fields, "header", *keys).lower()
        return {"location": location, "name": _or_guess(fields, "X-API-Key", "name", "header")}
    if kind == "http":
        clue = fold(as_text(fields.values.get("type")) + name)
        likely = next((word for word in ("basic", "digest") if word in clue), "bearer")
        return {"scheme": _or_guess(fields, likely, "scheme")} | _given(fields, "bearerFormat")
    if kind == "oauth2":
        flow = _flow(fields)
        return {"flows": flow} | _given(fields, "oauth2MetadataUrl") if flow else None
    if kind == "openIdConnect":
        return _given(fields, "openIdConnectUrl") or None
    return {} if kind == "mutualTLS" else None


def _or_guess(fields: Fields, guess: str, name: str, *others: str) -> str:
    if not (text := fields.text(name, *others)):
        fields.warn(name, f"missing; assumed {guess}")
    return text or guess


def _given(fields: Fields, *names: str) -> Json:
    return {name: text for name in names if (text := fields.text(name))}


def _flow(scheme: Fields) -> Json | None:
    listed = scheme.get("flows")
    flows = _without_case(scheme.child("flows", listed if isinstance(listed, dict) else {}), "flow")
    for name, needed in _FLOWS.items():
        if not isinstance(values := flows.get(name), dict):
            continue
        flow = flows.child(name, values)
        body = _given(flow, *needed, "refreshUrl")
        if not body.keys() >= set(needed):
            flow.warn("", f"needs {' and '.join(needed)}; dropped")
            continue
        scopes = flow.get("scopes") or {}
        if not isinstance(scopes, dict):
            flow.warn("scopes", "not a map; converted")
            scopes = dict.fromkeys(_scopes(scopes))
        # A scope with no description would be left out of the signed bytes.
        body["scopes"] = {scope: as_text(text) or scope for scope, text in scopes.items() if scope}
        if name == "authorizationCode" and flow.flag("pkceRequired"):
            body["pkceRequired"] = True
        flows.finish(*(key for key, value in flows.values.items() if is_empty(value)))
        return {name: body}
    return None
