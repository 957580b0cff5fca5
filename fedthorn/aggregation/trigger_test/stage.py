"""The trigger test as a stage, to go before any rule."""

from collections.abc import Sequence

import torch

from fedthorn.aggregation.base import Stage
from fedthorn.aggregation.trigger_test.detector import TriggerTest
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful


class TriggerFilter(Stage):
    """Passes on the clients whom a `TriggerTest` leaves a vote, less what it withholds."""

    def __init__(self) -> None:
        self.test = TriggerTest()

    def parts(self) -> Sequence[Stateful]:
        return (self.test,)

    def apply(self, updates: Updates) -> Updates:
        findings = self.test.examine(updates)
        reasons = zip(updates.clients, findings.reasons, strict=True)
        self.removed = {client: reason for client, reason in reasons if reason}
        if not (self.removed or findings.marked):
            return updates
        rows = [row for row, reason in enumerate(findings.reasons) if not reason]
        kept = updates.select(rows)
        for row, update in zip(rows, kept.values, strict=True):
            if row in findings.marked:
                findings.withhold(update, updates, torch.arange(len(updates)) == row)
        return kept
