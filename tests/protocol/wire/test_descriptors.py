import subprocess
import sys
from pathlib import Path

import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2
from a2a.types import a2a_pb2

from moot.protocol.wire.protobuf import POOL, SERVICES


def describe_field(field):
    target = field.message_type or field.enum_type
    return (
        field.number,
        field.type,
        field.json_name,
        field.is_repeated,
        field.has_presence,
        target and target.full_name,
        field.containing_oneof and field.containing_oneof.name,
    )


def describe(file):
    found = {}
    for message in file.message_types_by_name.values():
        for each in (message, *message.nested_types):
            found[each.full_name] = {field.name: describe_field(field) for field in each.fields}
    for enum in file.enum_types_by_name.values():
        found[enum.full_name] = {value.name: value.number for value in enum.values}
    for method in file.services_by_name["A2AService"].methods:
        types = (method.input_type.full_name, method.output_type.full_name)
        found[method.full_name] = (*types, method.client_streaming, method.server_streaming)
    return found


@pytest.mark.parametrize(("version", "sdk"), [("1.0", a2a_pb2), ("0.3", a2a_v0_3_pb2)])
def test_descriptors_match_the_official_ones(version, sdk):
    ours = describe(POOL.FindServiceByName(SERVICES[version]).file)
    assert len(ours) > 50
    assert ours == describe(sdk.DESCRIPTOR)


def test_the_descriptor_set_is_fresh():
    script = Path(__file__).parents[3] / "protos" / "compile.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0
