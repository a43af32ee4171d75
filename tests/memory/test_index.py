"""How memories are ranked."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from moot.memory.dates import named_dates
from moot.memory.index import MemoryIndex
from moot.memory.vectors import SHORTLIST, pack
from moot.store.memories import Memory

NOW = datetime(2026, 6, 1, tzinfo=UTC)
CHATTER = (
    "Yesterday my neighbours painted their fence blue, repaired the garage door, planted tulips, "
    "washed both cars, and invited everybody from the street to a long and noisy barbecue"
)


def memory(text, days=0, importance=1, source=""):
    return Memory(text, text, NOW - timedelta(days), source, importance, "")


def search(memories, query, limit=10):
    index = MemoryIndex()
    for each in memories:
        index.add(memory(each) if isinstance(each, str) else each)
    return index.search(query, None, limit, NOW.timestamp())


@pytest.mark.parametrize(
    ("text", "other", "query"),
    [
        ("I like tea", CHATTER, "Which tea?"),
        ("We went swimming", "We went home", "swims"),
        ("It is that one", CHATTER, "that one"),
        ("Я живу в Москве", "У меня есть кошка", "Москва"),
        ("我喜欢喝绿茶", "我住在北京", "茶"),
        ("私は猫を飼っています", "東京に住んでいます", "猫の名前"),
        ("저는 서울에서 살아요", "고양이를 키워요", "서울"),
        ("أحب القهوة", "عندي قطة صغيرة", "قهوة"),
        ("मुझे चाय पसंद है", "मेरे पास बिल्ली है", "चाय"),
        ("ฉันชอบกินมะม่วง", "บ้านอยู่เชียงใหม่", "มะม่วง"),
        ("ខ្ញុំចូលចិត្តកាហ្វេ", "ផ្ទះនៅភ្នំពេញ", "កាហ្វេ"),
        ("Ich mag Käsekuchen", "Ich wohne in Köln", "kasekuchen"),
    ],
)
def test_words_find_a_memory_in_any_script(text, other, query):
    assert search([text, other], query, 1) == search([other, text], query, 1) == [text]


def test_recency_and_importance_order_equals_but_do_not_outweigh_relevance():
    newer, older = memory("Room 2 is booked", 400, source="a"), memory("Room 1 is booked", 800)
    assert search([newer, older], "booked")[0] == search([older, newer], "booked")[0] == newer.text
    vital, minor = memory("Allergic to nuts", 0, 9, "a"), memory("Allergic to dust", 0, 2, "b")
    assert search([vital, minor], "allergic")[0] == vital.text
    assert search([older, vital, minor], "room") == [older.text, vital.text, minor.text]


def test_an_answer_is_found_by_the_question_before_it_in_its_source():
    question, answer = "What is your favourite book?", "Middlemarch, without doubt"
    found = search([question, memory(CHATTER, source="b"), answer], "favourite book")
    assert found == [question, answer, CHATTER]


def test_a_query_may_name_a_speaker_or_a_date():
    ana, bo = memory("Ana: Bo, the hike was long", 24, source="a"), memory("Bo: Ana, a long hike")
    assert search([ana, bo], "Ana's hike")[0] == search([ana, bo], "hike on 8 May")[0] == ana.text
    assert named_dates("May I march?") == []
    assert named_dates("2023-05-08, in may, June 3rd, 2021") == [
        (2023, 5, 8),
        (0, 5, 0),
        (2021, 6, 3),
    ]


def test_the_shortlist_of_a_large_set_holds_the_nearest_vector():
    index, chance = MemoryIndex(), np.random.default_rng(1)
    vectors = chance.normal(1, 1, (3 * SHORTLIST, 100))  # They lean one way, as some models' do.
    for number, vector in enumerate(vectors):
        index.vectors.put(index.add(memory(f"m{number}", source=str(number))), pack(vector))
    for number in (0, SHORTLIST + 7, len(vectors) - 1):
        query = pack(vectors[number] + chance.normal(0, 0.5, 100))
        assert index.search("", query, 1, 0) == [f"m{number}"]
        index.remove(f"m{number}")
        assert index.search("", query, 1, 0) != [f"m{number}"]
