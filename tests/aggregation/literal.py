"""Each rule as its paper states it: slow loops in float64 that share nothing with the product.

`u` is the list of updates, `w` the global weights and `f` the assumed number of attackers.
"""

import numpy as np
from numpy.linalg import norm
from scipy import stats
from sklearn.cluster import HDBSCAN, MeanShift, estimate_bandwidth


def cos(a, b):
    return a @ b / (norm(a) * norm(b)) if norm(a) and norm(b) else 0.0


def clip(x, limit):
    return x if norm(x) <= limit else x * limit / norm(x)


def low_median(values):
    return sorted(values)[(len(values) - 1) // 2]


def clip_to_median(u, factor=1.0):
    return np.array([clip(x, factor * low_median(norm(u, axis=1))) for x in u])


def bound_of_few(rows, counts):
    """The bound on an odd number of clients under 16, as docs/defenses.md states it."""
    low, median, high = np.exp(np.quantile(np.log(counts), [0.25, 0.5, 0.75]))
    believed = np.minimum(counts, median * min(median / low, high / median) ** 2)
    norms = norm(rows, axis=1)
    x, y = np.log(believed), np.log(norms)
    pairs = [(i, j) for i in range(len(x)) for j in range(len(x)) if x[i] > x[j]]
    gamma = np.clip(low_median([(y[i] - y[j]) / (x[i] - x[j]) for i, j in pairs]), 0, 1)
    fitted = np.median(norms / believed**gamma) * believed**gamma
    limits = 1.25 * np.maximum(np.median(norms), fitted)
    clipped = rows * np.minimum(1, limits / norms)[:, None]
    return clipped, np.maximum(believed, np.minimum(counts, 2 * median))


def krum_scores(u, f):
    neighbours = max(1, len(u) - f - 2)
    others = [[norm(x - y) ** 2 for j, y in enumerate(u) if j != i] for i, x in enumerate(u)]
    return [sum(sorted(distances)[:neighbours]) for distances in others]


def multi_krum(u, f, m):
    return u[np.argsort(krum_scores(u, f))[:m]].mean(0)


def trimmed_mean(u, f):
    return np.array([np.mean(sorted(column)[f : len(u) - f]) for column in u.T])


def bulyan(u, f):
    left, picked = list(range(len(u))), []
    while len(picked) < len(u) - 2 * f:
        scores = dict(zip(left, krum_scores(u[left], f), strict=True))
        picked.append(min(left, key=lambda i: (scores[i], ((u - u[i]) ** 2).sum())))
        left.remove(picked[-1])
    nearest = [column[np.argsort(abs(column - np.median(column)))] for column in u[picked].T]
    return np.array(nearest)[:, : len(u) - 4 * f].mean(1)


def centered_clipping(u, v, iterations, tau=None):
    for _ in range(iterations):
        radius = tau or low_median(norm(u - v, axis=1))
        v = v + np.mean([clip(x - v, radius) for x in u], axis=0)
    return v


def caf(u, f):
    c, least, best = np.ones(len(u)), np.inf, u.mean(0)
    while c.sum() > len(u) - 2 * f:
        mean = np.average(u, 0, c)
        values, vectors = np.linalg.eigh(np.cov(u.T, aweights=c, ddof=0))
        if values[-1] < least:
            least, best = values[-1], mean
        tau = ((u - mean) @ vectors[:, -1]) ** 2
        c = np.where(c > 0, c * (1 - tau / tau[c > 0].max()), 0)
    return best


def dnc(u, f, samples):
    good = set(range(len(u)))
    for sample in samples:
        centred = u[:, sample] - u[:, sample].mean(0)
        scores = (centred @ np.linalg.svd(centred)[2][0]) ** 2
        good &= set(np.argsort(scores)[: len(u) - f])
    return u[sorted(good)].mean(0)


def afa(x, counts, records):
    """One round on the vectors `x`, and who was kept. `records` holds each client's [α, β]."""
    unblocked = [i for i in range(len(x)) if stats.beta.cdf(0.5, *records[i]) <= 0.95]
    weights = np.array([count * a / (a + b) for count, (a, b) in zip(counts, records, strict=True)])
    good, xi = list(unblocked), 2.0
    while True:
        mean = np.average(x[good], 0, weights[good])
        s = np.array([cos(x[i], mean) for i in good])
        low, high = np.median(s) - xi * s.std(), np.median(s) + xi * s.std()
        bad = s < low if s.mean() < np.median(s) else s > high
        if not bad.any():
            break
        good, xi = [i for i, out in zip(good, bad, strict=True) if not out], xi + 0.5
    for i in unblocked:
        records[i][i not in good] += 1
    return mean, good


def fltrust(u, own):
    trust = [max(0, cos(x, own)) for x in u]
    return np.average([x * norm(own) / norm(x) for x in u], 0, trust)


def flair(u, f, reputation, last):
    scores = [
        sum(v**2 for v, s in zip(x, last, strict=True) if np.sign(v) != np.sign(s)) for x in u
    ]
    ranks = np.argsort(np.argsort(scores))
    penalised = (ranks < f) | (ranks >= len(u) - f)
    reputation = 0.99 * reputation + np.where(penalised, -(1 - 2 * f / len(u)), 2 * f / len(u))
    return np.average(u, 0, np.exp(reputation)), reputation, penalised


def cosdefense(u, w, last_layer):
    scores = np.array([abs(cos(x[last_layer], w[last_layer])) for x in u])
    scores = (scores - scores.min()) / (scores.max() - scores.min())
    return u[scores < scores.mean()].mean(0)


def signguard(u, stretch):
    norms, median = norm(u, axis=1), low_median(norm(u, axis=1))
    shares = np.array([[np.mean(np.sign(x[stretch]) == s) for s in (1, 0, -1)] for x in u])
    shares /= np.where(shares.max(0) > 0, shares.max(0), 1)
    bandwidth = estimate_bandwidth(shares, quantile=0.5)
    labels = MeanShift(bandwidth=bandwidth, cluster_all=False).fit_predict(shares)
    largest = labels == np.bincount(labels[labels >= 0]).argmax()
    return clip_to_median(u)[largest & (0.1 * median <= norms) & (norms <= 3 * median)].mean(0)


def foolsgold(u, sums):
    n = len(u)
    cs = np.array([[cos(sums[i], sums[j]) if i != j else 0 for j in range(n)] for i in range(n)])
    v = cs.max(1)
    for i in range(n):
        for j in range(n):
            if v[j] > v[i]:
                cs[i, j] *= v[i] / v[j]
    alpha = np.clip(1 - cs.max(1), 1e-300, 1)
    alpha = np.minimum(alpha / alpha.max(), 0.99)
    return np.average(u, 0, np.clip(np.log(alpha / (1 - alpha)) + 0.5, 0, 1))


def flame_without_noise(u, w):
    distances = np.array([[max(0, 1 - cos(w + x, w + y)) for y in u] for x in u])
    clusters = HDBSCAN(
        len(u) // 2 + 1, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True
    )
    return clip_to_median(u)[clusters.fit_predict(distances) == 0].mean(0)


def lasa(u, layers, matrices):
    u = clip_to_median(u)
    thinned = np.concatenate([np.arange(span.start, span.stop) for span in matrices])
    for x in u:
        x[thinned[np.argsort(abs(x[thinned]))[: int(0.3 * len(thinned))]]] = 0
    result = []
    for span in layers:
        part = u[:, span]
        purity = 0.5 * (1 + np.sign(part).sum(1) / abs(np.sign(part)).sum(1))
        scores = [abs(x - np.median(x)) / x.std() for x in (norm(part, axis=1), purity)]
        kept = (scores[0] < 1) & (scores[1] < 1)
        result.extend(part[kept].mean(0) if kept.any() else part.mean(0))
    return np.array(result)


def bfgs(moves, changes):
    """The dense matrix that the compact form stands for, by one rank-two update per pair."""
    b = np.eye(len(moves[0])) * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        b = b - np.outer(b @ s, b @ s) / (s @ b @ s) + np.outer(y, y) / (y @ s)
    return b


def arc(u, f):
    k = int(2 * (f / len(u)) * (len(u) - f))
    return np.array([clip(x, sorted(norm(u, axis=1), reverse=True)[k]) for x in u])


def nnm(u, f):
    return np.array([u[np.argsort(norm(u - x, axis=1))[: len(u) - f]].mean(0) for x in u])
