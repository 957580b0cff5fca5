"""The poisoning attacks' maths, on tensors, and the adversary that coordinates them."""

from fedthorn.attacks.adaptive.rehearsal import Rehearsal, detached
from fedthorn.attacks.adversary import Adversary
from fedthorn.attacks.base import Attack, Scene, View

__all__ = ["Adversary", "Attack", "Rehearsal", "Scene", "View", "detached"]
