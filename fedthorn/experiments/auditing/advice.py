"""A setting as code to paste into a Flower client, or as a site's node config."""

from decimal import ROUND_CEILING, Context

from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.options import public_name
from fedthorn.settings.privacy import NODE_PREFIX

DISTORTIONS = ("noise", "top_k", "quantize_bits")
BUDGET = ("epsilon", "delta", "clip_norm")
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}

PLAIN = """\
import torch
from torch.utils.data import DataLoader, RandomSampler

# In your client's train function. Another optimiser or rate needs an audit of its own.
optimizer = {optimizer}
{batches}
for inputs, labels in batches:
    optimizer.zero_grad()
    loss_function(model(inputs), labels).backward()
    optimizer.step()"""

DRAWN = """\
sampler = RandomSampler(dataset, num_samples={rows})
batches = list(DataLoader(dataset, batch_size={batch}, sampler=sampler)){times}"""

EPOCHS = """\
loader = DataLoader(dataset, batch_size={batch}, sampler=RandomSampler(dataset))
batches = (batch for epoch in range({epochs}) for batch in loader)"""

PRIVATE = """\
import torch
from fedthorn.client_app.privacy import dp_sgd

# In your client's train function. Reply with the weights alone: epsilon covers no loss or score.
optimizer = {optimizer}
with dp_sgd(
    model, optimizer, dataset, context,
    batch_size={batch}, local_steps={steps}, rounds={rounds},
    {budget},
) as private:
    for inputs, labels in private.batches:
        private.optimizer.zero_grad()
        loss_function(model(inputs), labels).backward()
        private.optimizer.step()"""

MOD = """\
from flwr.clientapp import ClientApp
from fedthorn.client_app.privacy import PrivacyMod

app = ClientApp(mods=[PrivacyMod({options})])"""

SECURE_SUM = """\
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from fedthorn.client_app.privacy import PrivacyMod

# Flower's secure aggregation needs its older API, in which client_fn returns a client.
app = ClientApp(client_fn, mods=[secaggplus_mod, PrivacyMod({options})])
# On the server, which must sample at least {clients} clients in every round. Set max_weight to the
# most rows at any site, or Flower clips that site's weights.
secure = SecAggPlusWorkflow(
    num_shares={shares}, reconstruction_threshold={clients}, max_weight={rows}
)
workflow = DefaultWorkflow(fit_workflow=secure)"""

ENCODER = """\
from fedthorn.leakage import TableEncoder

# Once, for all sites. The model then takes encoder.width inputs.
encoder = TableEncoder.fit(features, {encoding!r}, labels=classes)"""

LOSS = """\
from fedthorn.leakage import LOSSES

def loss_function(outputs, labels, loss=LOSSES[{loss!r}]):
    targets = loss.targets(outputs.shape[1], {classes}).to(outputs)
    return loss.per_row(outputs, targets[labels]).mean()"""


def client_code(
    settings: AuditSettings, stated: AuditSettings, classes: int, rows: int, update_norm: float
) -> str:
    """Code that trains as `settings` says, for a client that now trains as `stated` says."""
    parts = []
    if settings.encoding != stated.encoding:
        parts.append(ENCODER.format(encoding=settings.encoding))
    if settings.loss != stated.loss:
        parts.append(LOSS.format(loss=settings.loss, classes=classes))
    protection = _protection(settings, update_norm)
    options = _keywords({k: v for k, v in protection.items() if k not in BUDGET})
    if (clients := settings.summed_clients) > 1:
        # Flower wants an odd number of shares, above the number that rebuild a secret.
        shares = clients + 1 + clients % 2
        parts.append(SECURE_SUM.format(options=options, clients=clients, shares=shares, rows=rows))
    elif options:
        parts.append(MOD.format(options=options))
    return "\n\n".join([*parts, _training(settings, protection)])


def node_config(settings: AuditSettings, update_norm: float) -> str | None:
    """The same protection as TOML, if `settings` has any that fedthorn's own client can apply."""
    protection = _protection(settings, update_norm)
    if settings.summed_clients > 1 or not protection:
        return None
    return "\n".join(f"{NODE_PREFIX}{public_name(k)} = {v}" for k, v in protection.items())


def _protection(settings: AuditSettings, update_norm: float) -> dict[str, float]:
    """The one list of keys that both the code and the node config are written from.

    Noise needs a bound on the update, or a server could drown it by raising the learning rate.
    The bound is the longest update of the audit, rounded up, so it changes nothing that was tested.
    """
    names = (*DISTORTIONS, *(BUDGET if settings.epsilon else ()))
    keys = {name: value for name in names if (value := getattr(settings, name))}
    if settings.noise:
        keys["max_norm"] = float(Context(2, ROUND_CEILING).create_decimal(repr(update_norm)))
    return keys


def _training(settings: AuditSettings, protection: dict[str, float]) -> str:
    rows = settings.site_rows or settings.batch_size * (settings.local_steps or 1)
    batch, epochs = min(settings.batch_size, rows), settings.epochs
    descent = {"lr": settings.rate, "momentum": settings.momentum}
    options = _keywords(descent | {"weight_decay": settings.weight_decay})
    optimizer = f"torch.optim.{OPTIMIZERS[settings.optimizer]}(model.parameters(), {options})"
    if settings.epsilon:
        return PRIVATE.format(
            optimizer=optimizer,
            batch=batch,
            steps=settings.round_steps(rows),
            rounds=settings.total_rounds(rows),
            budget=_keywords({k: v for k, v in protection.items() if k in BUDGET}),
        )
    times = f" * {epochs}" if epochs > 1 else ""
    batches = (DRAWN if settings.local_steps else EPOCHS).format(
        rows=settings.round_rows(rows), batch=batch, times=times, epochs=epochs
    )
    return PLAIN.format(optimizer=optimizer, batches=batches)


def _keywords(values: dict[str, float]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if value)
