import os
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from moot.match import vector_cache
from moot.match.embedder import Embedder, load
from moot.match.vector_cache import VectorCache
from moot.protocol.errors import UsageError
from moot.settings import LIGHT_MODEL


class Counting:
    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return np.array([[len(text), 1 / 3] for text in texts], np.float32)


def test_vectors_outlive_a_restart_up_to_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_cache, "MAX_VECTORS", 2)
    embed = Counting()
    first = VectorCache(tmp_path / "v.db", 2).get(["a", "bb", "ccc", "bb"], embed)
    restarted = VectorCache(tmp_path / "v.db", 2)
    assert (restarted.get(["ccc"], embed) == first[2]).all()
    restarted.get(["a"], embed)
    assert embed.texts == ["a", "bb", "ccc", "a"]


def test_meshes_share_the_vectors_of_built_in_texts_but_not_of_their_cards(tmp_path, caplog):
    embed = Mock(side_effect=lambda texts, queries: np.ones((len(texts), 2), np.float32))
    model = SimpleNamespace(size=2, traits="", has_prompts=False, vectors=embed)
    (tmp_path / "unusable").touch()
    for mesh, shared in (
        ("one", "home"),
        ("two", "home"),
        ("two", "unusable"),
        ("new", "unusable"),
    ):
        each = Embedder(model, tmp_path / mesh, tmp_path / shared)
        assert each.built_in(["hello"]).shape == each.stored(["card"]).shape == (1, 2)
    embedded = [call.args[0][0] for call in embed.call_args_list]
    assert embedded == ["hello", "card", "card", "hello", "card"] and not caplog.text


def test_a_damaged_cache_is_done_without(tmp_path, caplog):
    (tmp_path / "v.db").write_bytes(b"not a database" * 100)
    assert VectorCache(tmp_path / "v.db", 2).get(["a"], Counting())[0, 0] == 1
    assert "cannot use the vector cache" in caplog.text


def test_a_downloaded_model_loads_with_no_network_by_name_or_folder(embedder, monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    attempts = []
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *args, **_: attempts.append(args))
    model = LIGHT_MODEL
    tokenizer = try_to_load_from_cache(model, "tokenizer.json")
    for source in (model, tokenizer.removesuffix("tokenizer.json")):
        assert load(source, None).embed("tea") @ embedder.embed("tea") == pytest.approx(1, abs=1e-4)
    assert not attempts


def test_onnx_runtime_is_told_to_report_nothing_before_it_is_imported():
    # The stand-in keeps a failure of this test from sending anything.
    script = """
import os, sys
class StandIn:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY") != "1")
sys.meta_path.insert(0, StandIn())
import moot.match.models.graph
sys.exit("it was not imported")
"""
    clean = {name: text for name, text in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], env=clean, check=True)


def test_a_model_that_cannot_be_had_says_why(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    with pytest.raises(UsageError, match="neither a folder nor"):
        load(str(tmp_path / "absent"), None)
    with pytest.raises(UsageError, match="needs a tokenizer"):
        load(str(tmp_path), None)
    for name in ("tokenizer.json", "model.onnx"):
        (tmp_path / name).write_text("damaged")
    with pytest.raises(UsageError, match="cannot load"):
        load(str(tmp_path), None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match="needs an extra"):
        load(str(tmp_path), None)
