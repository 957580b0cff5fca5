"""The source files behind a user's own defence, attack, task or model."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

INSTALLED = ("site-packages", "dist-packages")


def digests(name: str) -> list[str]:
    """Of a loaded module, and of each that it imports from its own project, however indirectly."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file:
        return []
    first = Path(file)
    root = first.parents[name.count(".") + (first.name == "__init__.py")]
    sources, waiting = {}, [first]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources[path] = path.read_bytes()
            package = ".".join(path.parent.relative_to(root).parts)
            for parts in _imported(sources[path], package):
                # Beside an installed package lie libraries, which are no part of its project.
                foreign = root.name in INSTALLED and parts[0] != name.partition(".")[0]
                if not foreign and parts[0] != "fedthorn":
                    waiting += _files(root, parts)
    return [hashlib.sha256(source).hexdigest() for source in sources.values()]


def _imported(source: bytes, package: str) -> Iterator[list[str]]:
    """The dotted name of all that the source imports, be it a module or something in one."""
    with suppress(SyntaxError, ValueError, ImportError):  # a compiled module has no source
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ([*base.split("."), alias.name] for alias in node.names)


def _files(root: Path, parts: list[str]) -> Iterator[Path]:
    for depth in range(1, len(parts) + 1):
        place = root.joinpath(*parts[:depth])
        yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))
