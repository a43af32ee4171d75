"""The tutorial works as it is written, and the docs' links lead somewhere."""

import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.cli.command import Running, environment, until

ROOT = Path(__file__).parents[1]
PLACEHOLDER = re.compile(r"(TASK_ID|QUESTION_ID|CAFE_PID)")
REGISTERED = "registered with the gateway"


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def squeeze(text):
    """Drop blank lines and the padding of columns, whose width varies."""
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())


def match(shown, output):
    """Match output against the page, where `…` is part of a line or, alone, any number of lines."""
    pattern = ""
    for line in squeeze(shown).splitlines():
        literal = re.escape(line).replace("…", ".*")
        pattern += r"(?:.*\n)*" if line == "…" else PLACEHOLDER.sub(r"(?P<\1>\\S+)", literal) + "\n"
    return re.fullmatch(pattern, squeeze(output))


class Reader:
    """Does what the tutorial says, and checks that it sees what the page shows."""

    def __init__(self, folder):
        self.folder = self._outputs = folder
        self.commands = []
        self.kept_running = []  # The first is `moot up`.
        self._copied = {}
        self._awaited_registrations = 0

    def save(self, text):
        """Save a file whose first line is a comment with its name. TOML is added to its file."""
        self._awaited_registrations = self.kept_running[0].output.count(REGISTERED) + 1
        name = text.splitlines()[0].removeprefix("# ")
        mode = "a" if name == "moot.toml" else "w"
        with (self.folder / name).open(mode, encoding="utf-8") as file:
            file.write(text)

    def type(self, line, shown):
        if self.kept_running:
            self.kept_running[0].wait_for(REGISTERED, times=self._awaited_registrations)
        if line.startswith("cd "):
            self.folder /= line.removeprefix("cd ")
            return
        command = self._start(PLACEHOLDER.sub(lambda found: self._copied[found[1]], line))
        if line.endswith("# keeps running"):
            self.kept_running.append(command)
            with suppress(AssertionError):  # The assertion below gives a better message.
                until(lambda: command.process.poll() is not None or match(shown, command.output))
            assert command.process.poll() is None and match(shown, command.output), command.output
        else:
            self.see_end(command, shown)

    def see_end(self, command, shown):
        assert command.process.wait(90) == 0, command.output
        found = match(shown, command.output)
        assert found, f"The page shows:\n{shown}\nThe command printed:\n{command.output}"
        self._copied |= found.groupdict()

    def _start(self, line):
        path = self._outputs / f"output-{len(self.commands)}.txt"
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # With `exec`, a signal reaches the command itself. `kill` may exist only inside the shell.
        script = line if line.startswith("kill ") else f"exec {line}"
        with path.open("wb") as file:
            process = subprocess.Popen(
                ["sh", "-c", script],
                cwd=self.folder,
                env=environment(PATH=search_path, PYTHONPATH="", MOOT_PORT="0", COLUMNS="200"),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.commands.append(Running(process, self.folder, path))
        return self.commands[-1]

    def stop(self):
        for command in reversed(self.commands):
            command.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                command.process.wait(30)
            command.process.kill()


def test_the_tutorial_does_what_it_shows(tmp_path):
    reader = Reader(tmp_path)
    try:
        for block in parse(ROOT / "docs" / "tutorial.md"):
            if block.type != "fence":
                continue
            if block.info == "console":
                for entry in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
                    reader.type(*entry.split("\n", 1))
            elif block.info == "text":  # The end of the last command that was left running.
                reader.see_end(reader.kept_running.pop(), block.content)
            else:
                reader.save(block.content)
        [mesh] = reader.kept_running
    finally:
        reader.stop()
    assert "ended by signal 9" in mesh.output and "taking up 1 task" in mesh.output
    assert "Traceback" not in mesh.output
    assert (reader.folder / "payments.txt").read_text() == "Grace paid 9 euros\n"


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    tokens, seen = parse(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    for token in parse(page):
        for child in token.children or ():
            if target := child.attrs.get("href") or child.attrs.get("src"):
                yield target


def test_every_relative_link_and_anchor_resolves():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
    relative = [(page, link) for page in pages for link in links(page) if not urlsplit(link).scheme]
    broken = []
    for page, link in relative:
        path, _, anchor = unquote(link).partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert relative
    assert broken == []
