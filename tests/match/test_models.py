"""Downloads models that have only safetensors, and compares them with sentence-transformers."""

import json
from pathlib import Path

import pytest

from moot.match.embedder import load
from moot.match.index import Index
from moot.match.models.files import find
from moot.protocol.cards.reader import read_texts
from moot.protocol.errors import UsageError
from moot.settings import BEST_MODEL, LIGHT_MODEL

pytestmark = pytest.mark.interop

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MESH = json.loads((Path(__file__).parent / "small_mesh.json").read_bytes())
# How sentence-transformers 6.3 begins each model's vector for "What's the weather tomorrow?".
REFERENCE = {
    BEST_MODEL: [-0.0315, 0.0088, -0.0207, -0.034],
    MULTILINGUAL: [0.0247, 0.0655, 0.0196, 0.0418],
    "ibm-granite/granite-embedding-97m-multilingual-r2": [-0.0156, -0.0027, 0.0317, -0.0039],
}


@pytest.mark.parametrize("model", REFERENCE)
def test_vectors_are_those_of_the_reference(model):
    vector = load(model, None).embed("What's the weather tomorrow?")
    assert vector[:4] == pytest.approx(REFERENCE[model], abs=0.004)


def test_english_cards_take_requests_in_other_scripts():
    index = Index(load(MULTILINGUAL, None))
    index.put_all({card["name"]: read_texts(card)[0] for card in MESH["cards"]})
    asked = {
        "明天会下雨吗？": "forecast",
        "Верните мне деньги за заказ": "refund",
        "كيف الطقس اليوم؟": "forecast",
    }
    for text, skill in asked.items():
        assert [(m.skill, m.confident) for m in index.search(text, limit=1)] == [(skill, True)]
    assert not any(match.confident for match in index.search("Wie backe ich Brot?"))


def test_a_models_prompts_and_length_are_honoured(embedder, tmp_path):
    files = find(LIGHT_MODEL)
    (tmp_path / "model.onnx").symlink_to(files.weights)
    (tmp_path / "tokenizer.json").symlink_to(files.tokenizer)
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    prompted = load(str(tmp_path), tmp_path)
    assert prompted.identity != embedder.identity
    for queries, same in ((True, "query: tea"), (False, "passage: tea")):
        [vector] = prompted.stored(["tea and cake"], queries=queries)
        assert vector @ embedder.embed(same) == pytest.approx(1, abs=1e-3)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(UsageError, match="cannot run its Dense module"):
        load(str(tmp_path), None)
