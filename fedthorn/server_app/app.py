"""What `flwr run` and `fedthorn deploy run` start."""

import secrets
from logging import getLogger

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.federation.federation import Federation
from fedthorn.federation.rounds import Run
from fedthorn.report import draw
from fedthorn.runs import request
from fedthorn.runs.folder import Row
from fedthorn.runs.request import RunRequest
from fedthorn.runs.resuming import choose_settings
from fedthorn.server_app.deployed import DeployedEngine
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import AUTO

logger = getLogger("flwr.fedthorn")

SIMULATION = "flwr-simulation"
"""Flower's name for the kind of run that has no real nodes."""
DEPLOYED_ROUND_SECONDS = 600.0
SEED_BITS = 128

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    given = {name: value for name, value in context.run_config.items() if value != AUTO}
    if grid.run.primary_task_type == SIMULATION:
        run = simulated_run(grid, choose_settings({**given, "engine": "flower"}))
    elif request.KEY in given:
        run = deployed_run(grid, RunRequest.take(str(given[request.KEY])))
    else:
        run = deployed_run(grid, RunRequest(given))
    logger.info("Report: %s", draw(run.play(_log_round)))


def simulated_run(grid: Grid, settings: RunSettings) -> Run:
    from fedthorn.server_app.simulated import SimulatedEngine  # only a simulation needs Ray

    federation = Federation(settings)
    engine = SimulatedEngine(federation)
    engine.connect(grid)
    return Run(federation, engine)


def deployed_run(grid: Grid, ticket: RunRequest) -> Run:
    settings = _deployed_settings(grid, ticket)
    federation = Federation(settings)
    engine = DeployedEngine(federation, grid, _private_seed(ticket, settings))
    run = Run(federation, engine, engine.sample)
    engine.enrol(run.folder, ticket.nodes)
    return run


def _deployed_settings(grid: Grid, ticket: RunRequest) -> RunSettings:
    """By default every node takes part, and has ten minutes for a round."""
    given = {**ticket.settings, "engine": "flower"}
    if given.get("resume"):
        return choose_settings(given)
    clients = len(ticket.nodes) or max(1, len(list(grid.get_node_ids())))
    return choose_settings({"clients": clients, "round-timeout": DEPLOYED_ROUND_SECONDS, **given})


def _private_seed(ticket: RunRequest, settings: RunSettings) -> int:
    if ticket.private_seed is not None:
        return ticket.private_seed
    if "seed" not in ticket.settings:
        return secrets.randbits(SEED_BITS)
    logger.warning("Nodes are told the seed, so they can foresee the sampling and the defence")
    return settings.seed


def _log_round(row: Row) -> None:
    rates = {name: row[name] for name in ("accuracy", "tpr", "fpr") if row[name] is not None}
    logger.info("Round %d: %s", row["round"], ", ".join(f"{k} {v:.1%}" for k, v in rates.items()))
