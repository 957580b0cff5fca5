"""A setting as code to paste into a Flower client, or as a site's node config."""

from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.privacy import NODE_PREFIX, Protection

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}

PLAIN = """\
import torch
from torch.utils.data import DataLoader, RandomSampler

# In your client's train function. Another optimiser or rate needs an audit of its own.
optimizer = {optimizer}
sampler = RandomSampler(dataset, num_samples={rows})
batches = list(DataLoader(dataset, batch_size={batch}, sampler=sampler))
for inputs, labels in batches{epochs}:
    optimizer.zero_grad()
    loss_function(model(inputs), labels).backward()
    optimizer.step()"""

PRIVATE = """\
import torch
from fedthorn.client_app.privacy import dp_sgd

# In your client's train function:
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


def client_code(settings: AuditSettings, stated: AuditSettings, classes: int, rows: int) -> str:
    """Code that trains as `settings` says, for a client that now trains as `stated` says."""
    parts = []
    if settings.encoding != stated.encoding:
        parts.append(ENCODER.format(encoding=settings.encoding))
    if settings.loss != stated.loss:
        parts.append(LOSS.format(loss=settings.loss, classes=classes))
    options = _keywords(settings, "noise", "top_k", "quantize_bits")
    if (clients := settings.summed_clients) > 1:
        # Flower wants an odd number of shares, above the number that rebuild a secret.
        shares = clients + 1 + clients % 2
        parts.append(SECURE_SUM.format(options=options, clients=clients, shares=shares, rows=rows))
    elif options:
        parts.append(MOD.format(options=options))
    return "\n\n".join([*parts, _training(settings)])


def node_config(settings: AuditSettings, update_norm: float) -> str | None:
    """The protection in `settings` as TOML, if it has any that fedthorn's own client can apply."""
    keys = settings.model_dump(include=set(Protection.model_fields), exclude_defaults=True)
    if settings.summed_clients > 1 or not keys.keys() - {"delta", "clip-norm"}:
        return None
    if settings.noise:
        keys["max-norm"] = float(f"{update_norm:.2g}")
    return "\n".join(f"{NODE_PREFIX}{name} = {value}" for name, value in keys.items())


def _training(settings: AuditSettings) -> str:
    batch, steps, epochs = settings.batch_size, settings.local_steps, settings.local_epochs
    options = ", ".join(filter(None, [f"lr={settings.rate}", _keywords(settings, "momentum")]))
    optimizer = f"torch.optim.{OPTIMIZERS[settings.optimizer]}(model.parameters(), {options})"
    if settings.epsilon:
        budget, rounds = _keywords(settings, "epsilon", "delta", "clip_norm"), settings.total_rounds
        return PRIVATE.format(
            optimizer=optimizer, batch=batch, steps=steps, rounds=rounds, budget=budget
        )
    passes = f" * {epochs}" if epochs > 1 else ""
    return PLAIN.format(optimizer=optimizer, rows=batch * steps, batch=batch, epochs=passes)


def _keywords(settings: AuditSettings, *names: str) -> str:
    return ", ".join(f"{name}={value}" for name in names if (value := getattr(settings, name)))
