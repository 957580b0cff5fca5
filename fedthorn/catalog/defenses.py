"""The built-in defences, and the stages that chain before them."""

from fedthorn.catalog.registry import Registry, Spec
from fedthorn.errors import require

ORACLE = "oracle"
"""FedAvg in a run that leaves the attackers out: the line no real defence should beat."""

ESTIMATORS = "fedthorn.aggregation.rules.estimators"
DETECTORS = "fedthorn.aggregation.rules.detectors"
BACKDOOR = "fedthorn.aggregation.rules.backdoor"

DEFENSES = Registry(
    "defense",
    {
        "fedavg": "fedthorn.aggregation.rules.fedavg:FedAvg",
        ORACLE: "fedthorn.aggregation.rules.fedavg:FedAvg",
        "thorn": "fedthorn.aggregation.thorn.rule:Thorn",
        "fedrola-lasi": f"{DETECTORS}.fedrola:FedRoLA(index=lasi)",
        "fedrola-pcsi": f"{DETECTORS}.fedrola:FedRoLA(index=pcsi)",
        "krum": f"{ESTIMATORS}.krum:Krum",
        "multi-krum": f"{ESTIMATORS}.krum:MultiKrum",
        "bulyan": f"{ESTIMATORS}.bulyan:Bulyan",
        "trimmed-mean": f"{ESTIMATORS}.trimmed_mean:TrimmedMean",
        "median": f"{ESTIMATORS}.trimmed_mean:Median",
        "geometric-median": f"{ESTIMATORS}.geometric_median:GeometricMedian",
        "centered-clipping": f"{ESTIMATORS}.centered_clipping:CenteredClipping",
        "caf": f"{ESTIMATORS}.caf:CAF",
        "dnc": f"{ESTIMATORS}.dnc:DnC",
        "afa": f"{DETECTORS}.afa:AFA",
        "fltrust": f"{DETECTORS}.fltrust:FLTrust",
        "fldetector": f"{DETECTORS}.fldetector:FLDetector",
        "flair": f"{DETECTORS}.flair:FLAIR",
        "cosdefense": f"{DETECTORS}.cosdefense:CosDefense",
        "signguard": f"{DETECTORS}.signguard:SignGuard",
        "foolsgold": f"{DETECTORS}.foolsgold:FoolsGold",
        "flame": f"{BACKDOOR}.flame:FLAME",
        "alignins": f"{BACKDOOR}.alignins:AlignIns",
        "rlr": f"{BACKDOOR}.rlr:RLR",
        "multi-metrics": f"{BACKDOOR}.multi_metrics:MultiMetrics",
        "lasa": f"{DETECTORS}.lasa:LASA",
    },
)

STAGES = Registry(
    "stage",
    {
        "bound": "fedthorn.aggregation.stages.bound:Bound",
        "clip": "fedthorn.aggregation.stages.clip:Clip",
        "arc": "fedthorn.aggregation.stages.arc:ARC",
        "nnm": "fedthorn.aggregation.stages.nnm:NNM",
        "bucketing": "fedthorn.aggregation.stages.bucketing:Bucketing",
        "trigger-test": "fedthorn.aggregation.trigger_test.stage:TriggerFilter",
    },
)


def parse_defense(text: str) -> tuple[list[Spec], Spec]:
    """The stages and the rule in text such as `arc+nnm+median`, with their names checked."""
    *stages, rule = Spec.parse_all(text)
    require(
        rule.name not in STAGES.entries,
        f"{rule.name} is a stage, which goes before a rule: {rule.name}+fedavg, {rule.name}+median",
    )
    DEFENSES.check(rule.name)
    for stage in stages:
        STAGES.check(stage.name)
    return stages, rule
