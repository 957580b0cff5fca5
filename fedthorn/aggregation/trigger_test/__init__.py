"""The test for backdoors: it looks for an input direction that most clients' data lacks."""

from fedthorn.aggregation.trigger_test.detector import Findings, TriggerTest

__all__ = ["Findings", "TriggerTest"]
