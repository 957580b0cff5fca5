import torch

from fedthorn.catalog import MODELS, TASKS


def test_adapters_alone_travel_and_they_rebuild_the_model():
    trained, fresh = (MODELS.build("lora(rank=2, hidden=8)", shape=(5,), classes=3) for _ in "ab")
    sizes = [array.numel() for array in trained.state_dict().values()]
    assert sizes == [2 * 5, 8 * 2, 2 * 8, 8 * 2, 3 * 8, 3]
    for weight in trained.parameters():
        weight.data += 0.1
    fresh.load_state_dict(trained.state_dict())
    x = torch.eye(5)
    assert torch.equal(fresh(x), trained(x))


def test_only_the_head_of_a_rows_task_is_trained():
    network = MODELS.build("heads(tasks=3)", shape=(5,), classes=2)
    network(torch.tensor([[0.5, -1, 0, 1, 0]])).sum().backward()
    assert [bool(head.bias.grad.any()) for head in network.heads] == [False, True, False]


def test_each_owner_of_fashion_pairs_has_one_task(data_dir):
    train = TASKS.build("fashion-pairs", data_dir=data_dir).train
    assert torch.equal(train.x[:, -5:].argmax(1), train.owners // 3)
    assert (2 * (train.owners // 3) + train.y).bincount().tolist() == [6000] * 10
