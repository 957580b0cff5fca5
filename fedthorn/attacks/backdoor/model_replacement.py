"""Model replacement (Bagdasaryan, Veit, Hua, Estrin and Shmatikov, AISTATS 2020)."""

from torch import Tensor

from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import View


class ModelReplacement(Backdoor):
    """A backdoor boosted by n/f, so that a mean over n clients lands on the f attackers' model."""

    def craft(self, view: View) -> Tensor:
        return view.own_times(self.scale * view.round_size / len(view.own))
