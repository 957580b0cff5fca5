"""From a grid's points to the runs to play: checked, each named once, and in a useful order."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from fedthorn.aggregation import Updates
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.attacks import Attack
from fedthorn.catalog import ORACLE, Spec
from fedthorn.core.layout import Layout
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.sweeps import own_code
from fedthorn.experiments.sweeps.layers import build_indices
from fedthorn.experiments.sweeps.worker import PlannedRun
from fedthorn.federation.federation import Federation, build_adversary, defense_of, pick_device
from fedthorn.federation.limits import require_feasible, require_finite_rounds
from fedthorn.runs.sweep_folder import Cell
from fedthorn.settings.federation import NO_ATTACK, NO_DEFENSE, RunSettings
from fedthorn.settings.placement import Placement
from fedthorn.settings.sweep import Point, spelt

WHEREABOUTS = ("data-dir", "device", "round-timeout")
"""Unless they are swept, these may change when a sweep is resumed."""
NAMES = ("defense", "attack", "task", "model", "server-optimizer")
"""The settings that can name a user's own code."""

DATA = ("task", "model", "data_dir", "partition", "clients", "alpha", "sends", "local_optimizer")
SIZES = ("round_size", "local_epochs", "batch_size")
DEFENSE = ("defense", "published", "assumed_malicious", "round_size", "server_optimizer", "engine")
ATTACK = ("attack", "attackers", "knowledge")


def plan(
    points: Sequence[Point], layer_indices: Sequence[str], placement: Placement
) -> tuple[list[Cell], list[PlannedRun]]:
    """The sweep's cells, and its distinct runs.

    Runs go seed by seed, so that a sweep cut short has whole seeds. Within a seed the reference
    lines come first and the rest are shuffled, so that shards get equal shares of slow runs.
    """
    everything = [point.settings for point in points]
    _check(everything, layer_indices, placement)
    oracle_keys = {
        _pick(settings, ATTACK): _as_the_oracle_sees(settings)
        for settings in _distinct(everything, ATTACK)
    }
    fixed = {name for name in WHEREABOUTS if len({p.values.get(name) for p in points}) == 1}
    digests = cache(own_code.digests)  # for this call alone, since a notebook outlives edits
    cells: list[Cell] = []
    orders: dict[str, PlannedRun] = {}
    for values, settings in points:
        facts = {name: value for name, value in _facts(settings).items() if name not in fixed}
        same = _essential(facts, oracle_keys[_pick(settings, ATTACK)])
        code = [digest for module in _own_modules(same) for digest in digests(module)]
        name = _name({**same, "code": code, "layers": list(layer_indices)})
        cells.append(Cell(values, _digest(facts), name))
        order = PlannedRun(
            name, _portable(settings, placement), layer_indices, placement.cpus_per_run
        )
        orders.setdefault(name, order)
    seeds = {seed: turn for turn, seed in enumerate(dict.fromkeys(s.seed for s in everything))}

    def turn(order: PlannedRun) -> tuple[int, bool, str]:
        reference = order.name.startswith((f"{ORACLE}_", f"{NO_DEFENSE}_{NO_ATTACK}_"))
        return seeds[order.settings["seed"]], not reference, _digest(order.name)

    return cells, sorted(orders.values(), key=turn)


def _check(runs: Sequence[RunSettings], layers: Sequence[str], placement: Placement) -> None:
    """Build each distinct part once, so that whatever would be refused is refused now."""
    build_indices(layers)
    require(
        not layers or all((each.engine, each.topology) == ("local", "star") for each in runs),
        "layer-indices needs the local engine and a server",
    )
    _each(_check_defense, runs, DEFENSE, "defense")
    _each(build_adversary, runs, ATTACK, "attack")
    for device in {settings.device for settings in runs}:
        require(
            ":" not in device or not placement.uses_ray,
            f"Ray shares out the GPUs, so use cuda for {device}, or add --serial",
        )
        if not placement.address:
            pick_device(device)
    # A cluster's nodes have their own files. Here, this also fetches the data once for all workers.
    if not placement.address:
        _each(_check_federation, runs, (*DATA, *SIZES), "task")
        aimed = [settings for settings in runs if "layer" in settings.attack]
        _each(_check_federation, aimed, ("task", "model", "attack"), "attack")


def _check_federation(settings: RunSettings) -> None:
    federation = Federation(settings.model_copy(update={"device": "cpu"}))
    # A GPU's memory is checked by the worker that is given it.
    on_cpu = pick_device(settings.device).type == "cpu"
    (require_feasible if on_cpu else require_finite_rounds)(federation)
    for coalition in federation.adversary.coalitions:
        coalition.modifiers.poisoned_layers(Layout.of(federation.initial_model))


def _check_defense(settings: RunSettings) -> None:
    if settings.engine == "flower" and ":" in settings.defense:
        return  # perhaps a Flower strategy, which only that engine can build
    defense = defense_of(settings, server_update=Updates.mean)  # which is never called
    Aggregator(defense, settings.server_optimizer)


def _each(
    check: Callable[[RunSettings], object],
    runs: Iterable[RunSettings],
    fields: Sequence[str],
    subject: str,
) -> None:
    for settings in _distinct(runs, fields):
        try:
            check(settings)
        except FedthornError as error:
            raise FedthornError(f"{subject} = {getattr(settings, subject)}: {error}") from error


def _distinct(runs: Iterable[RunSettings], fields: Sequence[str]) -> Iterable[RunSettings]:
    return {_pick(settings, fields): settings for settings in runs}.values()


def _pick(settings: RunSettings, fields: Sequence[str]) -> tuple[Any, ...]:
    return tuple(getattr(settings, field) for field in fields)


def _facts(settings: RunSettings) -> dict[str, Any]:
    """The settings in one spelling, without those left at a default."""
    given = settings.model_dump(mode="json", exclude_defaults=True)
    named = {"defense": spelt(settings.defense), "attack": spelt(settings.attack)}
    sizes = {"per-round": settings.round_size, "malicious": len(settings.attackers)}
    return {**given, **named, **sizes, "seed": settings.seed}


def _as_the_oracle_sees(settings: RunSettings) -> dict[str, Any]:
    """All that matters of an attack whose clients are left out: who they are, and any trigger."""
    adversary = build_adversary(settings)
    attacks = [coalition.attack for coalition in adversary.coalitions]
    if any(type(attack).trigger is not Attack.trigger for attack in attacks):
        return {}
    left_out = [client for client in settings.attackers if adversary.controls(client)]
    return {"attack": "any", "malicious": _digest(left_out), "knowledge": None}


def _essential(facts: Mapping[str, Any], for_oracle: Mapping[str, Any]) -> dict[str, Any]:
    """The facts without those that cannot change the result."""
    essential = dict(facts)
    if not facts["malicious"] and facts["attack"] == NO_ATTACK:
        essential["knowledge"] = None
        if facts["defense"] == ORACLE:
            essential["defense"] = NO_DEFENSE
    elif facts["defense"] == ORACLE:
        essential |= for_oracle
    return {name: value for name, value in essential.items() if value is not None}


def _own_modules(facts: Mapping[str, Any]) -> list[str]:
    """The user's modules that a run names. Editing their code replays it."""
    specs = [spec for name in NAMES if name in facts for spec in Spec.parse_all(facts[name])]
    return [spec.name.partition(":")[0] for spec in specs if ":" in spec.name]


def _portable(settings: RunSettings, placement: Placement) -> dict[str, Any]:
    """The settings for a worker, whose working folder may not be ours."""
    if settings.data_dir and not placement.address:
        return {**settings.to_dict(), "data-dir": str(settings.data_dir.absolute())}
    return settings.to_dict()


def _name(facts: Mapping[str, Any]) -> str:
    words = [re.sub(r"[^a-z0-9]+", "-", facts[part].lower()) for part in ("defense", "attack")]
    return "_".join([*(word[:40].strip("-") for word in words), str(facts["seed"]), _digest(facts)])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
