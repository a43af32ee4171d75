"""Which files the librarian reads, how it cuts them up, and what it ranks first."""

import os
from dataclasses import asdict

import pytest
from markdown_it import MarkdownIt

from moot_agents.sample import documents
from moot_agents.sample.markdown import cite, plain
from moot_agents.sample.passage_index import PassageIndex
from moot_agents.sample.passages import split

README = """\
<p align="center"><img src="logo.png"></p>

# Kiln

[![build](badge.svg)](ci)

Kiln bakes static sites from plain files.

## Installing

Use the package manager:

```sh
# not a heading

brew install kiln
```

## Testing

The suite takes a minute: `make check`.
"""
FILES = {
    "README.md": README,
    "CHANGELOG.md": "# 1.1\n\nFixed the cache.\n",
    "docs/cache.rst": "Caching\n=======\n\nPages are cached until their source changes.\n",
    "docs/deploy.md": "# Deploying\n\nCopy the site to a server. A proxy may cache it.\n",
    "docs/zh.md": "# 配置\n\n主题颜色写在配置文件里。\n",
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    index = PassageIndex(root)
    index.refresh()
    return index


@pytest.mark.parametrize(
    ("question", "place"),
    [
        ("How do I install it?", ("README.md", 11, 17)),
        ("how are the tests run", ("README.md", 21, 21)),
        ("How does the cache work?", ("docs/cache.rst", 4, 4)),
        ('deploy" OR (server*', ("docs/deploy.md", 3, 3)),
        ("如何修改主题颜色", ("docs/zh.md", 3, 3)),
        ("What is this?", ("README.md", 7, 7)),
    ],
)
def test_the_best_passage_comes_first_with_its_lines(tmp_path, question, place):
    best = write(tmp_path, FILES).search(question, 3)[0]
    file, first, last = place
    assert (best.file, best.first_line, best.last_line) == place
    assert best.text == "\n".join(FILES[file].split("\n")[first - 1 : last])


def test_a_subject_is_found_only_once_a_document_mentions_it(tmp_path):
    index = write(tmp_path, FILES)
    assert index.search("What about giraffes?", 3) == []
    (tmp_path / "zoo.txt").write_bytes("Zoo\r\n\r\nOne giraffe.\r\n".encode("utf-16"))
    assert index.refresh() == len(FILES) + 1
    assert [(each.file, each.last_line) for each in index.search("giraffes", 3)] == [("zoo.txt", 3)]


def test_only_the_folders_own_documents_are_read(tmp_path):
    root = tmp_path / "root"
    kept = ["a.md", "docs/keep.txt"]
    passed_over = [
        *(".hidden.md", ".notes/a.md", "node_modules/x/README.md", "env/a.md", "main.py"),
        *("private/a.md", "b.txt", "docs/draft.md", "excluded.md", "../outside/a.md"),
    ]
    files = dict.fromkeys(kept + passed_over, "needle") | {
        ".gitignore": "private/\n!\n*.txt\n",
        ".git/info/exclude": "excluded.md",
        "docs/.gitignore": "/draft.md\n!keep.txt\n",
        "env/pyvenv.cfg": "",
        "binary.md": b"needle\0\1",
    }
    index = write(root, files)
    (root / "link.md").symlink_to(tmp_path / "outside/a.md")
    (root / "linked").symlink_to(tmp_path / "outside")
    os.mkfifo(root / "pipe.md")
    index.refresh()
    assert [each.file for each in index.search("needle", 20)] == kept


def test_a_large_folder_is_cut_off_at_its_deepest(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENTS", 2)
    write(tmp_path, dict.fromkeys(["a/b/deep.md", "a/middle.md", "top.md"], "words"))
    assert [each.path for each in documents.find_documents(tmp_path)] == ["top.md", "a/middle.md"]


def test_a_long_block_is_cut_into_passages_that_lose_no_line():
    passages = split("a.txt", "\n".join(f"line {number}" for number in range(1, 1001)))
    assert max(len(each.text) for each in passages) <= 1400
    lines = [line for each in passages for line in range(each.first_line, each.last_line + 1)]
    assert lines == list(range(1, 1001))


def test_other_peoples_text_cannot_break_the_report():
    (passage,) = split("a`b.md", "See <b>this</b> `<tag>` \x1b![x](y.png):\n```\nnever closed")
    html = MarkdownIt().render(cite(asdict(passage)))
    assert "See this <code>&lt;tag&gt;</code> :" in html
    assert "</pre>\n<p>— <code>a`b.md:1-3</code></p>" in html
    line = plain("a_b *c* _d_ [e](f) <g> &amp;\n`h`")
    assert MarkdownIt().renderInline(line) == "a_b *c* _d_ [e](f) &lt;g&gt; &amp;amp; `h`"
