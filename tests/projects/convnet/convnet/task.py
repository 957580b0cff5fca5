from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedthorn.client_app.data_hook import poisonable

SERVER_ROWS = 300


def network():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y)


def server_data():
    return DataLoader(TensorDataset(*(each[:SERVER_ROWS] for each in digits())), SERVER_ROWS)


def node_data(partition, partitions, batch_size):
    x, y = (each[SERVER_ROWS + partition :: partitions] for each in digits())
    split = len(y) * 4 // 5
    training = DataLoader(TensorDataset(x[:split], y[:split]), batch_size, shuffle=True)
    return training, DataLoader(TensorDataset(x[split:], y[split:]), batch_size)


def train(model, batches, learning_rate):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for images, labels in batches:
        images, labels = poisonable(images, labels)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def evaluate(model, batches):
    loss = right = 0
    for images, labels in batches:
        images, labels = poisonable(images, labels)
        scores = model(images)
        loss += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        right += (scores.argmax(1) == labels).sum().item()
    return loss / len(batches.dataset), right / len(batches.dataset)
