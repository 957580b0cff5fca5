"""The manual's code blocks run, its links lead somewhere, and its generated page is current.

A page's Python and Bash blocks run in order in one empty folder, and its Python blocks share their
names. A block that follows `<!-- needs: WHAT -->` is only checked for its syntax and its flags.
"""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from fedthorn.cli import app
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import AUTO

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = {"README.md", "sweeps.md"}
NEEDS = {"gpu", "docker", "download", "minutes", "project"}
MARKER = re.compile(r"<!-- needs: (.*?) -->")
COMMAND = re.compile(r"(?:^|&& |; )(?:\w+=\S+ )*fedthorn ([^&|;>\n]*)", re.MULTILINE)
BLOCK_SECONDS = 600


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    needs: str | None


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    lines = page.read_text("utf-8").splitlines()
    for token in tokens(page):
        if token.type == "fence":
            start = token.map[0]
            marker = MARKER.search(lines[start - 1])
            yield Block(f"{page.name}:{start + 1}", token.info, token.content, marker and marker[1])


def runnable(page):
    return [each for each in blocks(page) if each.language in ("python", "bash") and not each.needs]


def each_page(pages, slow=()):
    cases = [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in slow))
        for page in pages
    ]
    return pytest.mark.parametrize("page", cases)


@each_page(filter(runnable, PAGES), slow=SLOW_PAGES)
def test_a_pages_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for block in runnable(page):
        if block.language == "python":
            exec(compile(block.code, block.place, "exec"), names)
        else:
            command = ["bash", "-euo", "pipefail", "-c", block.code]
            done = subprocess.run(command, capture_output=True, text=True, timeout=BLOCK_SECONDS)
            assert done.returncode == 0, f"{block.place}\n{done.stdout}{done.stderr}"


def unknown_flags(line):
    """The flags in a fedthorn command line that the command does not have."""
    command, words = typer.main.get_command(app), shlex.split(line, comments=True)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    given = {word.partition("=")[0] for word in words if word.startswith("--")}
    return given - known - {"--help"}


def test_a_flag_that_does_not_exist_is_noticed():
    assert unknown_flags("run --rounds 3 --defence median  # --no") == {"--defence"}


@each_page(PAGES)
def test_every_block_is_well_formed(page):
    for block in blocks(page):
        assert block.language, f"{block.place} names no language"
        assert block.needs in {None, *NEEDS}, block.place
        if block.language == "python":
            compile(block.code, block.place, "exec")
        elif block.language == "toml":
            tomllib.loads(block.code)
        elif block.language == "bash":
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
            for line in COMMAND.findall(block.code.replace("\\\n", " ")):
                assert not unknown_flags(line), block.place


def anchors(page):
    """The headings as GitHub spells them in links."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def local_links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [target for target in targets if target and "://" not in target]


@each_page([*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"])
def test_links_lead_somewhere(page):
    for link in local_links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in local_links(PAGES[0])}
    assert set(PAGES[1:]) <= linked


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run `make docs`"


def test_flowers_run_config_declares_every_setting():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    settings = RunSettings().to_dict().keys() - {"engine"}
    assert declared == dict.fromkeys(settings, AUTO)
