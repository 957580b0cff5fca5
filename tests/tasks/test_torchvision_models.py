import pytest
import torch
import torchvision

from fedthorn.catalog import MODELS
from fedthorn.errors import FedthornError

QUICK = ["mobilenet_v3_small", "squeezenet1-1", "shufflenet_v2_x0_5(size=40)"]
FAMILIES = """torchvision(name=alexnet) torchvision(name=vgg11) convnext_tiny densenet121 googlenet
efficientnet_b0 efficientnet_v2_s inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 regnet_y_400mf
resnext50_32x4d squeezenet1_0 swin_t swin_v2_t vit_b_32"""


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES.split())]
)
def test_a_classifier_trains_on_small_grey_images(name):
    network = MODELS.build(name, shape=(1, 8, 8), classes=7)
    assert network.train()(torch.rand(2, 1, 8, 8)).shape == (2, 7)


def test_built_in_names_keep_their_meaning_and_torchvisions_is_still_there():
    ours = MODELS.build("resnet18", shape=(3, 32, 32), classes=10)
    assert not any(isinstance(each, torchvision.models.ResNet) for each in ours.modules())
    theirs = MODELS.build("torchvision(name=resnet18)", shape=(3, 32, 48), classes=10).eval()
    images = torch.rand(1, 3, 32, 48)
    assert isinstance(theirs.network, torchvision.models.ResNet)
    assert torch.equal(theirs(images), theirs.network(images))


@pytest.mark.parametrize(
    ("name", "shape", "fault"),
    [
        ("densenet12", (3, 32, 32), "did you mean 'densenet121'"),
        ("torchvision(name=fcn_resnet50)", (3, 32, 32), "has no classifier"),
        ("resnet50", (105,), "grey or colour images"),
        ("resnet50", (32, 32, 3), "channels first"),
        ("inception_v3(size=64)", (3, 32, 32), "at least 75"),
        ("vit_b_16(size=32)", (3, 32, 32), "only size=224"),
    ],
)
def test_what_it_cannot_take_is_refused(name, shape, fault):
    with pytest.raises(FedthornError, match=fault):
        MODELS.build(name, shape=shape, classes=10)
