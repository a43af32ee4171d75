import re

import pytest

from moot.protocol.errors import UsageError
from moot.trust.keyring import API_KEY_PREFIX, api_key_hash
from moot_gateway import config
from tests.gateway.mesh import payroll, running_mesh, weather
from tests.support.scripted import card, respond, scripted, silence
from tests.support.waiting import eventually

CARD, CATALOG = "application/a2a-agent-card+json", "application/ai-catalog+json"


def names(items):
    return [each["identifier"].rpartition(":")[2] for each in items if each["type"] == CARD]


@pytest.mark.parametrize("file", ["ard.json", "ai-catalog.json"])
async def test_a_catalogue_leads_to_cards_and_to_the_search(mesh, file):
    got = await mesh.get(f"/.well-known/{file}")
    *agents, registry = got.json()["entries"]
    assert names(agents) == ["payroll", "travel", "weather"]
    assert agents[2]["identifier"] == "urn:air:agent.localhost:weather"
    assert agents[2]["capabilities"] == ["forecast", "pollen"]
    assert (await mesh.http.get(agents[2]["url"], headers=mesh.headers())).json()[
        "name"
    ] == "weather"
    assert (registry["type"], registry["url"]) == ("application/ai-registry+json", f"{mesh.url}/")
    again = {**mesh.headers(), "if-none-match": got.headers["etag"]}
    assert (await mesh.http.get(got.url, headers=again)).status_code == 304


async def test_a_closed_mesh_shows_a_stranger_nothing(mesh):
    assert names((await mesh.http.get(f"{mesh.url}/.well-known/ard.json")).json()["entries"]) == []
    refused = await mesh.http.get(f"{mesh.url}/agents")
    assert (refused.status_code, refused.json()["errorCode"]) == (401, "UNAUTHENTICATED")


async def test_an_api_key_opens_the_catalogue_as_a_token_does(mesh):
    key = API_KEY_PREFIX + "k" * 40
    await mesh.post("/admin/api-keys", {"name": "reader", "hash": api_key_hash(key)})
    got = await mesh.http.get(f"{mesh.url}/.well-known/ard.json", headers={"x-api-key": key})
    assert names(got.json()["entries"]) == ["payroll", "travel", "weather"]
    assert "private" in got.headers["cache-control"] and "x-api-key" in got.headers["vary"]


async def test_search_ranks_filters_and_pages(mesh):
    async def search(wanted=None, **more):
        query = {"text": "is snow forecast for my flight?", "filter": wanted or {}}
        return (await mesh.post("/search", {"query": query, **more})).json()

    first = await search(pageSize=1)
    assert first["results"][0]["metadata"]["skill"] == "forecast"
    assert 0 < first["results"][0]["score"] <= 100
    assert names((await search(pageSize=1, pageToken=first["pageToken"]))["results"]) == ["travel"]
    for wanted, expected in [
        ({"tags": "outdoors", "metadata.verified": ["true"]}, ["weather", "travel"]),
        ({"capabilities": ["book_flight", "juggle"], "publisher": "agent.localhost"}, ["travel"]),
        ({"type": ["application/mcp-server-card+json"]}, []),
        ({"trustManifest.attestations.type": "SOC2"}, []),
    ]:
        assert names((await search(wanted))["results"]) == expected


async def test_the_list_filters_orders_and_pages(mesh):
    page = (await mesh.get("/agents", pageSize=2, orderBy="name DESC")).json()
    assert (names(page["items"]), page["total"]) == (["weather", "travel"], 3)
    rest = (await mesh.get("/agents", orderBy="name DESC", pageToken=page["pageToken"])).json()
    assert (names(rest["items"]), rest.get("pageToken")) == (["payroll"], None)
    wanted = f"type = '{CARD}' AND tags = 'money,health' AND createdAfter > '2020-01-01'"
    assert names((await mesh.get("/agents", filter=wanted)).json()["items"]) == [
        "payroll",
        "weather",
    ]
    assert (await mesh.get("/agents", filter="updatedAfter > '2999-01-01'")).json()["total"] == 0


async def test_bad_requests_are_refused_in_ards_form(mesh):
    for answer, cause in [
        (await mesh.post("/search", {"query": {"text": ""}}), "empty"),
        (await mesh.post("/search", {"query": {"text": " \n"}}), "blank"),
        (await mesh.post("/search", {"query": {"text": "x" * 5000}}), "max_query"),
        (await mesh.post("/search", {"query": {"text": "x"}, "pageToken": "-1"}), "pageToken"),
        (await mesh.post("/search", {}), "query"),
        (await mesh.get("/agents", filter="tags"), "filter"),
        (await mesh.get("/agents", orderBy="colour"), "orderBy"),
        (await mesh.get("/agents", pageSize="none"), "pageSize"),
    ]:
        assert (answer.status_code, answer.json()["errorCode"]) == (400, "INVALID_ARGUMENT")
        assert cause in answer.json()["message"]


def importing(**urls):
    tables = {k: {"url": url, "allow_unsigned": True, "refresh": 0.1} for k, url in urls.items()}
    return {"catalog": {"imports": tables}}


async def lists(mesh, *expected):
    async def agrees():
        return list(await mesh.find()) == sorted(expected)

    await eventually(agrees, what=expected)


async def test_two_gateways_import_each_other_without_a_loop(tmp_path):
    async with (
        running_mesh(tmp_path / "north", weather()) as north,
        running_mesh(tmp_path / "south", config=importing(north=north.url)) as south,
    ):
        north.config = importing(south=south.url, itself=north.url)
        await north.restart()
        instance = await south.add(payroll())
        await lists(north, "weather", "south.payroll")
        await lists(south, "payroll", "north.weather")
        assert names((await south.get("/.well-known/ard.json")).json()["entries"]) == ["payroll"]
        assert list(await north.find(verified=False)) == ["south.payroll"]
        reply = await north.send("show my payslip")
        assert (reply.metadata["agent"], reply.data["skill"]) == ("south.payroll", "payslip")
        await instance.aclose()
        await lists(north, "weather")
        south.config = {}
        await south.restart()
        await lists(south)


async def test_an_imported_agent_hears_only_what_the_operator_subscribes_it_to(tmp_path):
    async with running_mesh(tmp_path / "north", weather()) as north:
        document = {**importing(north=north.url), "topics": {"news": ["north.weather"]}}
        async with running_mesh(tmp_path / "south", weather(), config=document) as south:
            await lists(south, "north.weather", "weather")
            for tag, receiver in [("outdoors", "weather"), ("topic:news", "north.weather")]:
                audience = await south.post("/registry/audience", {"tag": tag})
                assert list(audience.json()) == [receiver]


async def test_a_vendors_catalogue_is_read_by_this_gateways_rules(tmp_path, caplog):
    caplog.set_level("INFO", "moot")
    pages = {}

    async def serve(peer):
        page = pages.get(peer.path)
        await (respond(status=404) if page is None else page)(peer)

    def entry(name, kind=CARD, **content):
        return {"identifier": f"urn:air:example.org:team:{name}", "mediaType": kind, **content}

    def catalogue(*entries):
        return {"specVersion": "1.0", "entries": list(entries)}

    async with scripted(serve) as vendor:
        good = card(f"{vendor.url}/rpc")
        nested = catalogue(entry("again", CATALOG, url="/more.json"), entry("inner", data=good))
        root = catalogue(
            "junk",
            entry("plain", url="/old.json", version="1.9"),
            entry("plain", url="/card.json", version="1.10"),
            entry("more", CATALOG, url="/more.json"),
            entry("huge", url="/huge.json"),
            entry("hangs", url="/hangs.json"),
            entry("elsewhere", url="http://other.invalid/card.json"),
            entry("aimed", data=card("http://other.invalid/rpc")),
            entry("moved", url="/moved.json"),
            entry("dataset", "application/parquet", url="/data"),
        )
        pages["/.well-known/ai-catalog.json"] = respond(root)
        pages["/more.json"], pages["/card.json"] = respond(nested), respond(good)
        pages["/huge.json"] = respond({**good, "description": "x" * 20_000})
        pages["/hangs.json"] = silence
        pages["/moved.json"] = respond(status=302, location="http://other.invalid/card.json")
        settings = importing(vendor=vendor.url, strict=vendor.url)
        del settings["catalog"]["imports"]["strict"]["allow_unsigned"]
        limits = {"max_card": 10_000, "connect_timeout": 0.5}
        async with running_mesh(tmp_path, config=settings, **limits) as mesh:
            await lists(mesh, "vendor.inner", "vendor.plain")
            for cause in (
                "vendor.huge: .* over max_card",
                "vendor.hangs: .* in time",
                "elsewhere': other.invalid is not the catalogue's host",
                "vendor.aimed: other.invalid is not the catalogue's host",
                "vendor.moved: other.invalid is not the catalogue's host",
                "strict.plain: .* not signed",
            ):
                await eventually(lambda cause=cause: re.search(cause, caplog.text), what=cause)
            for strayed in (pages["/moved.json"], respond(card("http://other.invalid/rpc"))):
                caplog.clear()
                pages["/card.json"] = strayed
                await eventually(lambda: "plain cannot be listed: other.invalid is" in caplog.text)
                pages["/card.json"] = respond(good)
                await eventually(lambda: "vendor.plain is listed again" in caplog.text)
            pages["/.well-known/ai-catalog.json"] = respond(status=503)
            await eventually(
                lambda: re.search("importing vendor: .*(HTTP 503|unavailable)", caplog.text)
            )
            await lists(mesh, "vendor.inner", "vendor.plain")
            pages["/.well-known/ai-catalog.json"] = respond(nested)
            await lists(mesh, "vendor.inner")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"domain": "no domain"}, "domain must be"),
        ({"imports": {"a.b": {"url": "https://example.org"}}}, "a prefix is"),
        ({"imports": {"a": {"url": "example.org"}}}, "url must be"),
    ],
)
def test_a_mistake_in_the_table_is_named(table, cause):
    with pytest.raises(UsageError, match=cause):
        config.read({"catalog": table})
