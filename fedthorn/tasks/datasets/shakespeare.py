"""Shakespeare's plays by speaking role (McMahan et al., 2017; LEAF, Caldas et al., 2018)."""

import gzip
import re
import string
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import Tensor

from fedthorn.errors import require
from fedthorn.tasks.datasets.sources import Download, decoded, fetch
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

URL = (
    "https://raw.githubusercontent.com/riccardomurri/pyspark-intro-course/"
    "5330a47cc628915348f985939556585212da7888/data/shakespeare.txt.gz"
)
"""A copy, at a fixed commit, of the edition of 1994, which Project Gutenberg has withdrawn."""
NAMES = ("shakespeare.txt.gz", "1994-01-100.zip", "100.txt", "pg100.txt", "pg100.txt.gz")
ALPHABET = f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}}}"
"""LEAF's 80 characters."""
CONTEXT = 80
TEST_SHARE = 0.1
RECIPES = {"lstm": Recipe(local_epochs=2, batch_size=128, learning_rate=0.1, weight_decay=0)}

BYLINE = re.compile(r"^by William Shakespeare$", re.MULTILINE)
SPEECH = re.compile(
    r"( {0,2})(?!ACT |Act |SCENE|Scene)((?:\d\. )?[A-Z][A-Za-z' ]{1,30})\.(?: (.*))?$"
)
NOT_SPOKEN = re.compile(r"<<.*?>>|\[[^\[\]]*\]", re.DOTALL)
"""The edition's notices, and stage directions in brackets."""
TRAILING_DIRECTION = re.compile(r" {3,}.*")
LEAST_SPEECHES = 100
"""A work with fewer is a poem."""


def shakespeare(data_dir: Path | None = None, stride: int = 5) -> Task:
    """The character that follows 80 others, at every `stride`-th place in each role's lines.

    The last tenth of a role's text is for testing, and shares no character with the rest.
    """
    require(stride >= 1, f"shakespeare's stride must be at least 1, not {stride}")
    path = fetch("shakespeare", NAMES, Download(URL, _read_roles), data_dir)
    data = decoded("shakespeare", [path], lambda: _read_roles(path))
    texts = data["characters"].split(data["lengths"].tolist())
    parts = [text.tensor_split([round((1 - TEST_SHARE) * len(text))]) for text in texts]
    train, test = (_examples([part[side] for part in parts], stride) for side in (0, 1))
    return Task(train, test, len(ALPHABET), RECIPES, Tensor.long)


def _examples(texts: list[Tensor], stride: int) -> Examples:
    windows = {
        role: text.unfold(0, CONTEXT + 1, stride)
        for role, text in enumerate(texts)
        if len(text) > CONTEXT
    }
    rows = torch.cat(list(windows.values()))
    owners = torch.cat([torch.full((len(part),), role) for role, part in windows.items()])
    return Examples(rows[:, :-1], rows[:, -1].long(), owners)


def _read_roles(path: Path) -> dict[str, Tensor]:
    works = BYLINE.split(NOT_SPOKEN.sub("", _read_text(path)))[1:]
    texts = [text for work in works for text in _roles(work.partition("THE END")[0])]
    require(
        any(TEST_SHARE * len(text) > CONTEXT + 1 for text in texts),
        f"found no plays in {path}: it must be the edition of 1994, from {URL}",
    )
    numbers = {character: number for number, character in enumerate(ALPHABET)}
    characters = [numbers.get(character, numbers[" "]) for text in texts for character in text]
    lengths = torch.tensor([len(text) for text in texts])
    return {"characters": torch.tensor(characters, dtype=torch.uint8), "lengths": lengths}


def _roles(work: str) -> list[str]:
    """Each role's lines as one text. A speech opens with a name and runs on two spaces deeper."""
    lines = work.splitlines()
    margins = Counter(match[1] for match in map(SPEECH.match, lines) if match)
    if margins.total() < LEAST_SPEECHES:
        return []
    margin = margins.most_common(1)[0][0]
    runs_on = re.compile(margin + r" {2,4}(?!Enter|Re-enter|Exit|Exeunt)(\S.*)")
    roles: dict[str, list[str]] = defaultdict(list)
    speaker = None
    for line in lines:
        if (opening := SPEECH.match(line)) and opening[1] == margin:
            speaker, spoken = opening[2], opening[3] or ""
        elif more := runs_on.match(line):
            spoken = more[1]
        else:
            continue
        if speaker:
            roles[speaker] += TRAILING_DIRECTION.sub("", spoken.strip()).split()
    return [" ".join(words) for words in roles.values()]


def _read_text(path: Path) -> str:
    if path.suffix == ".zip":
        return zipfile.Path(path, "100.txt").read_text(encoding="utf-8-sig")
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        return file.read()
