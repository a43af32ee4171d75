"""Builds the forms of a card that signers sign (A2A section 8.4, and the SDKs)."""

import re
from typing import Any, TypeAlias

from moot.protocol.cards.fields import is_empty

Json: TypeAlias = dict[str, Any]

# The messages of a2a.proto. `!` marks a field that stays at its default value: one that is
# REQUIRED, `optional` or a message. After `:` comes the message in it; `{}` means a map of them.
_FLOW = "refreshUrl scopes! tokenUrl!"
_MESSAGES = {
    "Card": "name! description! version! supportedInterfaces!:Interface provider!:Provider"
    " documentationUrl! iconUrl! capabilities!:Capabilities securitySchemes:{}Scheme"
    " securityRequirements:Requirement defaultInputModes! defaultOutputModes! skills!:Skill",
    "Interface": "url! protocolBinding! protocolVersion! tenant",
    "Provider": "url! organization!",
    "Capabilities": "streaming! pushNotifications! extendedAgentCard! extensions:Extension",
    "Extension": "uri description required params!",
    "Skill": "id! name! description! tags! examples inputModes outputModes"
    " securityRequirements:Requirement",
    "Requirement": "schemes:{}Scopes",
    "Scopes": "list",
    "Scheme": "apiKeySecurityScheme!:ApiKey httpAuthSecurityScheme!:Http mtlsSecurityScheme!:Mtls"
    " oauth2SecurityScheme!:OAuth openIdConnectSecurityScheme!:OpenId",
    "ApiKey": "description location! name!",
    "Http": "description scheme! bearerFormat",
    "OAuth": "description flows!:Flows oauth2MetadataUrl",
    "OpenId": "description openIdConnectUrl!",
    "Mtls": "description",
    "Flows": "authorizationCode!:Code clientCredentials!:Client deviceCode!:Device"
    " implicit!:Implicit password!:Password",
    "Code": f"{_FLOW} authorizationUrl! pkceRequired",
    "Client": _FLOW,
    "Device": f"{_FLOW} deviceAuthorizationUrl!",
    "Implicit": "authorizationUrl refreshUrl scopes",
    "Password": "tokenUrl refreshUrl scopes",
}
FIELDS = {
    message: {
        name: (bool(stays), bool(is_map), inner)
        for name, stays, is_map, inner in re.findall(r"(\w+)(!?):?(\{\})?(\w*)", fields)
    }
    for message, fields in _MESSAGES.items()
}


def as_served(document: Json) -> Json:
    return {key: value for key, value in document.items() if key != "signatures"}


def specified(document: Json, *, keep_unknown: bool = False) -> Json:
    """The specification's form: without the fields that merely hold their default."""
    form: Json = _without_defaults(as_served(document), "Card", keep_unknown)
    return form


def pruned(document: Json) -> Json:
    """The SDKs' form: the fields of 1.0 alone, with no empty value at any depth."""
    return prune(specified(document)) or {}


def prune(value: Any) -> Any:
    """`value` without null, "", [] and {}; None if nothing is left."""
    if isinstance(value, dict):
        value = {key: kept for key, item in value.items() if (kept := prune(item)) is not None}
    elif isinstance(value, list):
        value = [kept for item in value if (kept := prune(item)) is not None]
    return None if is_empty(value) else value


def _without_defaults(value: Any, message: str, keep_unknown: bool) -> Any:
    if isinstance(value, list):
        return [_without_defaults(item, message, keep_unknown) for item in value]
    if not message or not isinstance(value, dict):
        return value
    form = {}
    for name, item in value.items():
        if name not in FIELDS[message]:
            if keep_unknown:
                form[name] = item
            continue
        stays, is_map, inner = FIELDS[message][name]
        if item is None or (not stays and (item is False or is_empty(item))):
            continue
        if is_map and isinstance(item, dict):
            form[name] = {k: _without_defaults(v, inner, keep_unknown) for k, v in item.items()}
        else:
            form[name] = _without_defaults(item, inner, keep_unknown)
    return form
