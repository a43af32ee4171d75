from datetime import UTC, datetime, timedelta

import grpc
import pytest
from a2a.types import a2a_pb2 as pb
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as ser
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from moot.protocol import errors as e
from moot.protocol.wire import error_mapping, protobuf
from moot.server.bindings.grpc import create_server


def request(text="a", data=None, tenant=""):
    built = pb.SendMessageRequest(tenant=tenant, message={"message_id": "m", "role": "ROLE_USER"})
    built.message.parts.add(text=text)
    built.message.metadata.update(data or {})
    return built.SerializeToString()


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def send(channel, payload, **metadata):
    method = channel.unary_unary(protobuf.method_path("1.0", "SendMessage"))
    return method(payload, metadata=[(k.replace("_", "-"), v) for k, v in metadata.items()])


async def refusal(pipeline, payload, **metadata):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await send(pipeline.channel, payload, **metadata)
    error = caught.value
    return error_mapping.from_grpc(error.code().name, error.details(), error.trailing_metadata())


async def test_tenant_metadata_and_extensions(pipeline):
    call = send(pipeline.channel, request(tenant="x"), a2a_extensions="urn:a", trace_bin=b"\xff")
    await call
    assert (pipeline.admitted, pipeline.call.version, pipeline.call.certificate) == (
        ["x"],
        "1.0",
        None,
    )
    assert (await call.initial_metadata())["a2a-extensions"] == "urn:a"


@pytest.mark.parametrize(
    ("payload", "kind", "field"),
    [
        (b"", e.InvalidParams, "message"),
        (b"\xff\xff", e.ParseError, ""),
        (request("zz").replace(b"zz", b"\xff\xff"), e.ParseError, ""),
        (request(data={"n": [float("nan")]}), e.InvalidParams, "message.metadata"),
        (request(data=nested(20)), e.ParseError, ""),
        (request(data=nested(60)), e.ParseError, ""),
        (request("x" * 100_001), e.TooLarge, ""),
    ],
    ids=["empty", "garbage", "utf-8", "nan", "deep", "deeper", "large"],
)
async def test_bad_input_reaches_no_handler(pipeline, payload, kind, field):
    error = await refusal(pipeline, payload)
    assert (type(error), error.field, pipeline.invoked) == (kind, field, [])


async def test_the_caller_is_admitted_before_its_request_is_judged(pipeline):
    pipeline.refusal = e.Unauthenticated()
    assert type(await refusal(pipeline, b"\xff")) is e.Unauthenticated


@pytest.mark.parametrize("version", ["0.3", "9.9"])
async def test_the_version_must_be_the_packages(pipeline, version):
    assert type(await refusal(pipeline, request(), a2a_version=version)) is e.VersionNotSupported


async def test_errors(pipeline):
    pipeline.failure = e.Busy("語" * 20_000, field="語" * 20_000, retry_after=4)
    assert (await refusal(pipeline, request())).retry_after == 4
    pipeline.failure = RuntimeError("hunter2")
    assert str(await refusal(pipeline, request())).startswith("Internal error (log id")


async def test_health_follows_readiness(pipeline):
    health = health_pb2_grpc.HealthStub(pipeline.channel)
    status, ask = health_pb2.HealthCheckResponse, health_pb2.HealthCheckRequest
    watch = health.Watch(ask())
    assert (await watch.read()).status == status.SERVING
    pipeline.ready = False
    assert (await health.Check(ask(service=protobuf.SERVICES["1.0"]))).status == status.NOT_SERVING
    assert (await watch.read()).status == status.NOT_SERVING
    watch.cancel()
    assert await health.Check(ask(service="other")).code() == grpc.StatusCode.NOT_FOUND


async def test_reflection_describes_every_service(pipeline):
    stub = reflection_pb2_grpc.ServerReflectionStub(pipeline.channel)

    async def ask(**question):
        asked = iter([reflection_pb2.ServerReflectionRequest(**question)])
        (answer,) = [answer async for answer in stub.ServerReflectionInfo(asked)]
        return answer

    names = [each.name for each in (await ask(list_services="")).list_services_response.service]
    assert set(names) > set(protobuf.SERVICES.values())
    for name in names:
        found = (await ask(file_containing_symbol=name)).file_descriptor_response
        file = FileDescriptorProto.FromString(found.file_descriptor_proto[0])
        assert f"{file.package}.{file.service[0].name}" == name


async def test_a_busy_port_is_not_shared(pipeline):
    with pytest.raises(RuntimeError, match="bind"):
        create_server(pipeline, bool).add_insecure_port(pipeline.address)


async def test_the_client_certificate_reaches_the_call(pipeline):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    public = certificate.public_bytes(ser.Encoding.PEM)
    private = key.private_bytes(ser.Encoding.PEM, ser.PrivateFormat.PKCS8, ser.NoEncryption())
    server = create_server(pipeline, bool, tls=True)
    mutual = grpc.ssl_server_credentials([(private, public)], public, require_client_auth=True)
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', mutual)}"
    await server.start()
    credentials = grpc.ssl_channel_credentials(public, private, public)
    options = [("grpc.ssl_target_name_override", "localhost")]
    try:
        async with grpc.aio.secure_channel(address, credentials, options) as channel:
            await send(channel, request())
    finally:
        await server.stop(None)
    assert pipeline.call.certificate == certificate.public_bytes(ser.Encoding.DER)
