import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn.errors import FedthornError
from fedthorn.tasks import partition


def generator(seed=0):
    return np.random.default_rng(seed)


@given(st.integers(1, 60), st.integers(0, 300), st.floats(0.001, 100), st.integers(0, 99))
def test_each_row_goes_to_one_client_and_no_client_is_empty(clients, spare, alpha, seed):
    labels = generator(seed).integers(7, size=2 * (clients + spare))
    rows = np.arange(0, len(labels), 2)
    for shards in (
        partition.iid(rows, clients, generator(seed)),
        partition.dirichlet(rows, labels, clients, alpha, generator(seed)),
    ):
        assert len(shards) == clients
        assert min(map(len, shards)) > 0
        assert np.array_equal(np.sort(np.concatenate(shards)), rows)


def test_iid_sizes_differ_by_at_most_one():
    assert sorted(map(len, partition.iid(np.arange(11), 3, generator()))) == [3, 4, 4]


@pytest.mark.parametrize("alpha", [0.5, 5])
def test_class_shares_have_the_dirichlet_variance(alpha):
    clients, classes, per_class = 40, 50, 2000
    labels = np.repeat(np.arange(classes), per_class)
    shards = partition.dirichlet(np.arange(len(labels)), labels, clients, alpha, generator())
    shares = np.array([np.bincount(labels[rows], minlength=classes) for rows in shards]) / per_class
    expected = (1 / clients) * (1 - 1 / clients) / (clients * alpha + 1)
    assert shares.var() == pytest.approx(expected, rel=0.15)


def test_a_seed_fixes_the_partition():
    labels = np.arange(200) % 4
    first, again, other = (
        np.concatenate(partition.dirichlet(np.arange(200), labels, 8, 0.5, generator(seed)))
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(("clients", "owners_each"), [(6, 1), (3, 2)])
def test_natural_keeps_owners_whole(clients, owners_each):
    owners = 10 * (np.arange(60) % 6)
    shards = partition.natural(np.arange(60), owners, clients, generator())
    assert [len(set(owners[rows])) for rows in shards] == [owners_each] * clients
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(60))


def test_natural_refuses_more_clients_than_owners():
    with pytest.raises(FedthornError, match="2 owners"):
        partition.natural(np.arange(8), np.arange(8) % 2, 3, generator())


def test_geometric_sizes_fall_by_one_factor():
    assert partition.geometric_sizes(1110, 3, 100).tolist() == [1000, 100, 10]
    with pytest.raises(FedthornError, match="too few"):
        partition.geometric_sizes(110, 3, 100)


@given(st.integers(1, 40), st.floats(1, 20), st.floats(0.001, 100), st.integers(0, 99))
def test_clients_get_the_sizes_asked_for_however_skewed(clients, ratio, alpha, seed):
    labels = generator(seed).integers(7, size=1600)
    rows = np.arange(0, len(labels), 2)
    sizes = partition.geometric_sizes(len(rows), clients, ratio)
    for shards in (
        partition.iid(rows, clients, generator(seed), sizes),
        partition.sized_dirichlet(rows, labels, sizes, alpha, generator(seed)),
    ):
        assert list(map(len, shards)) == sizes.tolist()
        assert np.array_equal(np.sort(np.concatenate(shards)), rows)


@pytest.mark.parametrize(("alpha", "least", "most"), [(0.05, 0.5, 1), (1000, 0.1, 0.13)])
def test_alpha_sets_the_skew_among_clients_of_given_sizes(alpha, least, most):
    rows = np.arange(20_000)
    sizes = partition.geometric_sizes(len(rows), 20, 5)
    shards = partition.sized_dirichlet(rows, rows % 10, sizes, alpha, generator())
    commonest = [np.bincount(shard % 10).max() / len(shard) for shard in shards]
    assert least <= np.mean(commonest) <= most


def test_a_rare_class_is_thinned_and_the_others_are_kept():
    rows, labels = np.arange(135), np.arange(135) % 3
    kept = partition.with_rare_class(rows, labels, 0.1, generator())
    assert np.bincount(labels[kept]).tolist() == [10, 45, 45]
    with pytest.raises(FedthornError, match=r"own share, 0\.333"):
        partition.with_rare_class(rows, labels, 0.5, generator())


def test_owners_rows_are_cut_no_more_than_the_proportions_need():
    shards = partition.cut_in_proportion([np.arange(40)] * 3, np.array([1, 4, 2]))
    assert list(map(len, shards)) == [10, 40, 20]
