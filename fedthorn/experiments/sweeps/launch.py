"""Starts or resumes a sweep."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedthorn import __version__
from fedthorn.core.requirements import require_ray
from fedthorn.errors import require
from fedthorn.runs.folder import FINISHED
from fedthorn.settings.options import home_expanded
from fedthorn.settings.placement import Placement
from fedthorn.settings.sweep import SweepGrid

if TYPE_CHECKING:
    from fedthorn.experiments.sweeps.worker import Files, PlannedRun
    from fedthorn.runs.sweep_folder import SweepFolder


def sweep(
    source: str | Path | None = None,
    out: str | Path | None = None,
    *,
    add_defense: str | Sequence[str] = (),
    add_attack: str | Sequence[str] = (),
    on_run: Callable[[int, int], None] | None = None,
    **overrides: Any,
) -> "SweepFolder":
    """Play the runs of a grid that `out` does not hold yet, and draw its report.

    A run that fails does not stop the others: see `summary["status"]` and `summary["failures"]`.

    Args:
        source: a TOML file or the name of a bundled sweep.
        out: the sweep's folder. By default a new one under `runs/`.
        add_defense, add_attack: names to put in the grid beside its own.
        on_run: told how many runs have ended, and of how many.
        overrides: settings, each with a value or a list of them, and `Placement`'s fields.
    """
    placement = Placement.of(
        {k: overrides.pop(k) for k in Placement.model_fields & overrides.keys()}
    )
    grid = (
        SweepGrid.load(source, overrides)
        .adding("defense", add_defense)
        .adding("attack", add_attack)
    )
    points = grid.points()
    path = home_expanded(out) if out else None

    from fedthorn.experiments.reporting import redraw
    from fedthorn.experiments.sweeps.plan import plan
    from fedthorn.runs.sweep_folder import SweepFolder

    SweepFolder.require_usable(path)
    cells, orders = plan(points, grid.layer_indices, placement)
    if path and not placement.mix_releases:
        _require_one_release(SweepFolder(path), orders)
    if _needs_ray(orders[placement.share], placement):
        require_ray("a sweep without --serial")
    folder = SweepFolder.open(path, grid.to_dict(), cells)
    orders = orders[placement.share]
    to_do = [order for order in orders if folder.result(order.name)["status"] not in FINISHED]
    on_run = on_run or (lambda done, total: None)
    done = len(orders) - len(to_do)
    on_run(done, len(orders))
    try:
        with closing(_play(to_do, placement)) as ended:
            for name, files in ended:
                folder.store(name, files)
                done += 1
                on_run(done, len(orders))
    finally:
        with folder.lock():
            redraw(folder)
    return folder


def _require_one_release(folder: "SweepFolder", orders: Sequence["PlannedRun"]) -> None:
    """A defence or a default may change between releases, and with it the ranking."""
    if (folder.path / "plan.json").exists():
        held = {cell.run: folder.result(cell.run) for cell in folder.cells}
        ended = {run: each["fedthorn"] for run, each in held.items() if each["status"] in FINISHED}
        others = sorted(map(str, set(ended.values()) - {__version__}))
        require(
            not others or all(order.name in ended for order in orders),
            f"{folder.path} holds runs played by fedthorn {' and '.join(others)}, whose results "
            f"may differ from those of {__version__}: choose another --out, or add --mix-releases",
        )


def _play(
    orders: Sequence["PlannedRun"], placement: Placement
) -> Generator[tuple[str, "Files"], None, None]:
    from fedthorn.experiments.sweeps.cluster import play_on_ray
    from fedthorn.experiments.sweeps.worker import play

    if _needs_ray(orders, placement):
        yield from play_on_ray(orders, placement)
    else:
        yield from ((order.name, play(order)) for order in orders)


def _needs_ray(orders: Sequence["PlannedRun"], placement: Placement) -> bool:
    # Ray takes seconds to start, which a single run would not earn back.
    worthwhile = len(orders) > 1 and all(map(_suits_a_worker, orders))
    return bool(orders and placement.uses_ray and (worthwhile or placement.address))


def _suits_a_worker(order: "PlannedRun") -> bool:
    """The flower engine starts a Ray of its own, and no worker can import a notebook's classes."""
    return order.settings["engine"] == "local" and "__main__:" not in str(order.settings)
