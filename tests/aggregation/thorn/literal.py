"""The equations of docs/thorn.md in float64, step by step. Step 4's trigger test has its own."""

from collections import defaultdict

import numpy as np
from numpy.linalg import norm

L, G, O, D, EPS, K, S, T, MU, V = 2.5, 10, 0.3, 0.4, 0.05, 3, 0.75, 0.2, 0.75, 256  # noqa: E741
MANY, FEWEST, COPY, ROUNDING, WIDTH, SIGNATURE, PERIOD = 16, 3, 200, 1e-6, 4096, 512, 2**17 - 1


def med(x):
    return np.median(x) if len(x) > 2 else min(x)


def wmed(x, weights):
    reached = weights[x.argsort()].cumsum()
    return np.sort(x)[reached >= reached[-1] / 2][0]


def unit(x):
    return x / np.maximum(norm(x, axis=-1, keepdims=True), 1e-30)


def pos(x):
    return np.maximum(x, 0)


def fold(x, width):
    return np.stack([np.bincount(np.arange(len(row)) % width, row, width) for row in x])


def support(cosines):
    n = len(cosines)
    others = [sorted(np.delete(row, i), reverse=True) for i, row in enumerate(cosines)]
    return np.array([row[n // 2 - 1] if row else 1.0 for row in others])


def ceiling(x):
    m = med(x)
    return m + max(np.log(L), 2 * min(m - np.quantile(x, 0.25), np.quantile(x, 0.75) - m))


class Literal:
    def __init__(self, shapes, key):
        self.shapes, self.key = list(shapes.values()), key
        self.round, self.progress, self.longest = 0, np.zeros(WIDTH), 0.0
        blank = {"last": 0, "s": 0.0, "delta": 0.0, "o": 0.0, "b": 0.0, "h": np.zeros(SIGNATURE)}
        self.records = defaultdict(lambda: blank)

    def aggregate(self, u, claims, clients, vouched, statistics):
        """The step, and each client's weight and score."""
        active, self.sampled = u.any(1), len(u)
        clients = np.array(clients)[active]
        w, f, s, usual_count = self.judge(
            u[active], claims[active], clients, vouched[active], statistics[active]
        )
        weights = np.where(vouched, claims, np.minimum(claims, L * usual_count))
        weights[active] = w
        weights /= weights.sum()
        self.progress = self.progress + weights[active] * f @ self.z
        scores = np.zeros(len(u))
        scores[active] = s
        return weights[active] * f @ u[active], weights, scores

    def sketches(self, u):
        n, d = u.shape
        draws = np.random.default_rng(self.key).integers(2, size=min(d, PERIOD), dtype=np.int8)
        flips = np.resize(2.0 * draws - 1, d)
        values, signs = [], []
        for layer in np.split(u, np.cumsum([np.prod(shape) for shape in self.shapes])[:-1], 1):
            size = layer.shape[1]
            voice = np.sqrt(min(1, size / V))
            share = np.sqrt(np.sum((norm(layer, axis=1) / norm(u, axis=1)) ** 2) / self.sampled)
            values.append(layer * (voice / share if share else 0))
            signs.append(np.sign(layer) * voice / np.sqrt(size) * (2 * layer.any(1).sum() > n))
        return (fold(np.hstack(parts) * flips, WIDTH) for parts in (values, signs))

    def judge(self, u, claims, clients, vouched, statistics):
        n, d = u.shape
        many, self.round = n >= MANY, self.round + 1
        last, s0, delta0, o0, b0, h = (
            np.array([self.records[client][name] for client in clients])
            for name in ("last", "s", "delta", "o", "b", "h")
        )
        new, held = ~h.any(1), s0 >= 1
        usual = ~held if 2 * held.sum() < n else np.ones(n, bool)

        def above(x):
            return x - med(x[usual])

        # 1. Angles
        self.z, signs = self.sketches(u)
        z = unit(self.z)
        cos = z @ z.T
        a, a_signs = support(cos), support(unit(signs) @ unit(signs).T)
        supported = a > max(med(a), 0) / 4
        r = 1 - (unit(fold(z, SIGNATURE)) * unit(h)).sum(1)
        p = unit(self.progress)
        matrices = [shape for shape in self.shapes if len(shape) > 1]
        sides = min(n, matrices[-1][0], np.prod(matrices[-1][1:])) if matrices else n
        kappa = S / max(1, sides - 1) ** 2

        # 2. Sizes
        x, y = np.log(claims), np.log(norm(u, axis=1))
        most = np.full(n, ceiling(x[usual]))
        if not many:
            borne_out = med(x[usual]) + np.minimum(np.log(L) + 2 * above(y), 2 * np.log(G))
            most = np.where(supported, np.maximum(most, borne_out), most)
        c = np.minimum(x, most)
        if not many:
            c = np.array([c[x <= x[i]].max() if supported[i] else c[i] for i in range(n)])
        c = np.where(vouched, x, c)
        pairs = [(i, j) for i in np.flatnonzero(usual) for j in np.flatnonzero(usual)]
        slopes = sorted((y[i] - y[j]) / (c[i] - c[j]) for i, j in pairs if c[i] > c[j])
        gamma = np.clip(slopes[(len(slopes) - 1) // 2], 0, 1) if slopes else 0
        e = np.exp(above(y - gamma * c))
        f = np.minimum(1, L / e)
        if many:
            f = np.where(vouched, f, np.minimum(f, np.exp(ceiling(y[usual]) - y)))

        # 3. Charges
        def standing(v, floor, excuse):
            return (above(v) - excuse) / (floor + 2 / d + K * med(abs(above(v))[usual]))

        length = np.exp(med(y[usual]))
        self.longest = max(self.longest, length)
        excuse = kappa * (1 + new) * ~held
        opposition = standing(-a * length / self.longest, O, excuse) * (a < 0)
        habit = above(-h @ unit(fold([self.progress], SIGNATURE)[0]))
        uneven = np.clip(np.maximum(e - 1, (K * med(abs(np.log(e[usual])))) ** 2), 0, 1)
        excuse = np.select([held, new], [kappa * uneven, kappa], habit.clip(0, kappa))
        undoing = standing(-e * (z @ p), D, excuse) * (held | (a <= med(a) + ROUNDING))
        delta = MU**2 * delta0 + (1 - MU**2) * above(-a_signs) if many else delta0
        direction = np.max([opposition, undoing, standing(delta, EPS, kappa) * many], axis=0)
        stake = np.exp(c)[direction > 1 / 2].sum() / np.exp(c).sum()
        direction = np.where(held, direction, direction * min(1, stake / T))
        centre = np.sort(statistics, axis=0)[(n - 1) // 2]
        others = [
            standing(r, 1, 0) * (r > 1),
            np.log(e) / np.log(G),
            norm(statistics - centre, axis=1) / (G * norm(centre)),
        ]
        t = np.max([direction, *others], axis=0) * (n >= FEWEST)

        # 4. Flags
        s = np.clip(np.maximum(t, MU * s0 + held * t / 2), 0, K)
        s = np.where(s > np.sort(s)[n // 2], s, np.minimum(s, 1 / 2))
        rank = K * (s >= 1) + r + EPS * (abs(above(y)) + abs(c - med(x[usual])))
        same = (cos > 1 + ROUNDING - med(1 - a) / COPY) & (2 / d < O)
        copy = [any(same[i, j] and (rank[j], j) < (rank[i], i) for j in range(n)) for i in range(n)]
        flagged = (s >= 1) | copy

        # 5. Weights
        w = np.exp(c) * np.clip(2 - 2 * s, EPS, 1) * ~flagged
        o, b = o0, b0
        if not many:
            pull = w * f * np.exp(y)
            apart = ~supported & (med(a) > 0) & (med(a) - a > S * O + K * kappa) & ~flagged
            for i in np.flatnonzero(apart):
                w[i] *= np.clip((pull.sum() - pull[i]) / (2 * pull[i]), EPS**2, 1)
        else:
            exposure = np.clip(np.maximum(above(r) / O, 2 * np.mean(last != self.round - 1)), 0, 1)
            q = np.maximum((1 - b0) * usual, EPS**2)
            larger = c - med(x[usual])
            size = np.minimum(np.exp(larger), L) * np.minimum(np.exp(above(y)), L)
            unexplained = np.log(pos(cos) @ size / np.maximum((cos**2).sum(1), 1))
            twinship = np.arctanh(np.clip(np.sort(cos)[:, -1 - n // 6], -0.99, 0.99))
            total = 0
            for m in (-a_signs, r, unexplained, (q - cos @ q) / q.sum(), twinship):
                m = m - wmed(m, q)
                total = total + np.clip(m / (1.4826 * wmed(abs(m), q) + EPS), 0, 2 * K)
            o = MU**2 * o0 + (1 - MU**2) * (total - wmed(total, q))
            b = exposure * np.clip(o - 1 / 2, 0, 1) * (o > med(o))
            w *= (1 - b + b / max(1, b.sum())) * np.exp(-b * pos(larger))
            f = f * np.exp(-b * pos(above(y) + np.log(f)))
            pull = w * f * norm(self.z, axis=1)
            backing = pos(cos) @ pull - pos(pull - med(pull[pull > 0]))
            w *= np.minimum(1, med(backing[pull > 0]) / backing.clip(min=1e-30)) ** (2 * exposure)

        # 6. Memory
        sent = np.minimum(e, L)[:, None] * fold(z, SIGNATURE)
        for i, client in enumerate(clients):
            signature = h[i] if flagged[i] else sent[i] if new[i] else None
            self.records[client] = {
                "last": self.round,
                "s": s[i],
                "delta": delta[i],
                "o": o[i],
                "b": b[i],
                "h": MU**2 * h[i] + (1 - MU**2) * sent[i] if signature is None else signature,
            }
        return w, f, np.maximum(s, flagged), np.exp(med(x[usual]))
