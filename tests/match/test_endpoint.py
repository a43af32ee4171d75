import numpy as np
import pytest

from moot.match.arrays import unit
from moot.match.embedder import load
from moot.match.models.endpoint import ModelChanged
from moot.protocol.errors import Unavailable, UsageError
from tests.support.embeddings import serving_embeddings


@pytest.fixture
def server():
    with serving_embeddings() as server:
        yield server


def test_texts_go_in_batches_and_come_back_in_order(server):
    texts = ["", "\ud800", *(f"text {n}" for n in range(40))]
    vectors = load(server.model, None).vectors(texts)
    assert np.allclose(vectors, unit(np.array([server.vector(text) for text in texts])))
    assert [len(asked["input"]) for *_, asked in server.requests] == [1, 32, 12]


def test_openais_key_goes_only_to_openais_url(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    monkeypatch.setenv("OPENAI_API_KEY", "first")
    load("openai:nomic:v1", None)
    load(server.model, None)
    monkeypatch.setenv("EMBEDDINGS_API_KEY", "second")
    load(server.model, None)
    assert [(path, key, asked["model"]) for path, key, asked in server.requests] == [
        ("/v1/embeddings", "Bearer first", "nomic:v1"),
        ("/v1/embeddings", None, "tiny"),
        ("/v1/embeddings", "Bearer second", "tiny"),
    ]


@pytest.mark.parametrize("change", [{"size": 64}, {"seed": 1}], ids=str)
def test_another_model_behind_the_same_name_is_never_mixed_in(server, tmp_path, change):
    first = load(server.model, tmp_path)
    first.stored(["rain"])
    assert load(server.model, tmp_path).identity == first.identity
    vars(server).update(change)
    with pytest.raises(ModelChanged):
        first.embed("rain")
    second = load(server.model, tmp_path)
    assert second.identity != first.identity
    assert second.stored(["rain"])[0] @ second.embed("rain") == pytest.approx(1, abs=1e-3)


def test_a_text_past_the_servers_length_is_cut(server):
    server.longest = 600
    short, long = load(server.model, None).vectors(["rain", "rain " * 400])
    assert short @ long == pytest.approx(1)


def test_a_failing_endpoint_is_not_asked_again_at_once(server):
    embedder = load(server.model, None)
    server.status = 503
    for _ in range(3):
        with pytest.raises(Unavailable, match="answered 503"):
            embedder.embed("rain")
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"status": 401}, "401 Unauthorized; check EMBEDDINGS_API_KEY"),
        ({"body": b"<html>"}, "did not answer with vectors"),
        ({"body": b'{"data": []}'}, "a vector for each text"),
        ({"body": b'{"data": [{"embedding": [0, 0]}]}'}, "a vector for each text"),
    ],
)
def test_a_bad_answer_says_what_is_wrong(server, fault, said):
    vars(server).update(fault)
    with pytest.raises(UsageError, match=said):
        load(server.model, None)


def test_an_endpoint_needs_a_models_name(server):
    with pytest.raises(UsageError, match="must name the model"):
        load(server.url, None)
