"""The equations of docs/thorn.md in float64, step by step. Step 4's trigger test has its own."""

from collections import defaultdict

import numpy as np
from numpy.linalg import norm

L, G, O, LAMBDA, EPS, K, T, MU, V = 2.5, 10, 0.3, 0.25, 0.05, 3, 0.2, 0.75, 256  # noqa: E741
MANY, FEWEST, COPY = 16, 3, 200
ROUNDING, WIDTH, SIGNATURE, PERIOD, ROWS = 1e-6, 4096, 512, 2**17 - 1, 32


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


def support(cosines, usual):
    rank = max(1, usual.sum() // 2) - 1
    others = [
        sorted([c for j, c in enumerate(row) if usual[j] and j != i] + [-1], reverse=True)
        for i, row in enumerate(cosines)
    ]
    return np.array([row[rank] for row in others])


def ceiling(x, limit=L):
    m = med(x)
    return m + max(np.log(limit), 2 * min(m - np.quantile(x, 0.25), np.quantile(x, 0.75) - m))


def overlaps(raw, centred):
    """The cosines between the DᵀD of each client's longest rows."""
    longest = np.argsort(-norm(raw, axis=2))[:, :ROWS]
    moments = [(d[rows].T @ d[rows]).ravel() for d, rows in zip(centred, longest, strict=True)]
    return unit(np.array(moments)) @ unit(np.array(moments)).T


class Literal:
    def __init__(self, shapes, key):
        self.shapes, self.key = list(shapes.values()), key
        self.round, self.progress, self.longest = 0, np.zeros(WIDTH), 0.0
        self.step, self.sent = np.zeros(SIGNATURE), {}
        blank = {"last": 0, "s": 0.0, "delta": 0.0, "o": 0.0, "b": 0.0, "h": np.zeros(SIGNATURE)}
        self.records = defaultdict(lambda: blank)

    def aggregate(self, u, claims, clients, vouched, statistics):
        """The step, and each client's weight and score."""
        active, self.sampled = u.any(1), len(u)
        clients = np.array(clients)[active]
        w, f, s, usual_count, exposure = self.judge(
            u[active], claims[active], clients, vouched[active], statistics[active]
        )
        weights = np.where(vouched, claims, np.minimum(claims, L * usual_count))
        weights[active] = w
        weights /= weights.sum()
        step = fold([weights[active] * f @ self.z], SIGNATURE)[0]
        back = -step @ self.step / max(self.step @ self.step, 1e-30)
        f = f / (1 + exposure.mean() * np.clip(back, 0, K))
        step = weights[active] * f @ self.z
        self.progress, self.step = self.progress + step, fold([step], SIGNATURE)[0]
        self.sent = dict(zip(clients, fold(self.z, SIGNATURE), strict=True))
        scores = np.zeros(len(u))
        scores[active] = s
        return weights[active] * f @ u[active], weights, scores

    def sketches(self, u):
        n, d = u.shape
        draws = np.random.default_rng(self.key).integers(2, size=min(d, PERIOD), dtype=np.int8)
        flips = np.resize(2.0 * draws - 1, d)
        plain, values, signs, matrices = [], [], [], []
        ends = np.cumsum([np.prod(shape) for shape in self.shapes])[:-1]
        for shape, layer in zip(self.shapes, np.split(u, ends, 1), strict=True):
            size, common = layer.shape[1], 2 * layer.any(1).sum() > n
            voice = np.sqrt(min(1, size / V))
            share = np.sqrt(np.sum((norm(layer, axis=1) / norm(u, axis=1)) ** 2) / self.sampled)
            scale = voice / share if common else voice
            raw = layer.reshape(n, shape[0], -1)
            read = raw[:, :: int(np.ceil(shape[0] / ROWS))] / norm(u, axis=1)[:, None, None]
            mean = unit(np.sqrt((read**2).sum((0, 1)))) if raw.shape[2] > 1 else np.ones(1)
            centred = raw - (1 - LAMBDA) * (raw @ mean)[:, :, None] * mean
            plain.append(layer * scale)
            values.append(centred.reshape(n, -1) * scale)
            signs.append(np.sign(layer) * voice / np.sqrt(size) * common)
            if len(shape) > 1 and layer.any(1).all():
                matrices.append((raw, centred))
        z, signs = (fold(np.hstack(parts) * flips, WIDTH) for parts in (values, signs))
        return z, signs, norm(z, axis=1) / norm(np.hstack(plain), axis=1), matrices

    def judge(self, u, claims, clients, vouched, statistics):
        n, d = u.shape
        many, self.round = n >= MANY, self.round + 1
        last, s0, delta0, o0, b0, h = (
            np.array([self.records[client][name] for client in clients])
            for name in ("last", "s", "delta", "o", "b", "h")
        )
        new, held = ~h.any(1), s0 >= 1
        usual = ~held if 4 * (~held).sum() > n else np.ones(n, bool)

        def above(x):
            return x - med(x[usual])

        # 1. Angles
        self.z, signs, k, matrices = self.sketches(u)
        z = unit(self.z)
        cos = z @ z.T
        a, a_signs = support(cos, usual), support(unit(signs) @ unit(signs).T, usual)
        supported = a > max(med(a), 0) / 4
        r = 1 - (unit(fold(z, SIGNATURE)) * unit(h)).sum(1)
        head = [shape for shape in self.shapes if len(shape) > 1][-1]
        kappa = 1 / max(1, min(head[0], np.prod(head[1:])) - 1) ** 2
        first, final = np.ones((2, n))
        if matrices and not many:
            shared = [support(overlaps(*matrices[end]), usual).clip(1e-30) for end in (0, -1)]
            first, final = (np.minimum(1, v / med(v[usual])) ** (1 - kappa) for v in shared)
        exposure = np.clip(np.maximum(above(r) / O, 2 * np.mean(last != self.round - 1)), 0, 1)
        exposure = exposure * (1 - kappa) * many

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
        fitted = usual if many or (usual & supported).sum() < FEWEST else usual & supported
        pairs = [(i, j) for i in np.flatnonzero(fitted) for j in np.flatnonzero(fitted)]
        slopes = sorted((y[i] - y[j]) / (c[i] - c[j]) for i, j in pairs if c[i] > c[j])
        gamma = np.clip(slopes[(len(slopes) - 1) // 2], 0, 1) if slopes else 0
        e = np.exp(y - gamma * c - med((y - gamma * c)[fitted]))
        self.longest = max(self.longest, np.exp(med(y[usual])))
        rho = np.exp(med(y[usual])) / self.longest
        limit = L ** (1 + kappa * (1 - rho))
        f = np.minimum(1, limit / e) ** (2 - kappa)
        if many:
            f = np.where(vouched, f, np.minimum(f, np.exp(ceiling(y[usual], limit) - y)))

        # 3. Charges
        distress = np.where(held, 1, rho)
        p = np.minimum(e, L) * (z @ unit(self.progress))
        curvature = np.array(
            [
                unit(now - self.sent[client]) @ unit(self.step) if client in self.sent else 0.0
                for client, now in zip(clients, fold(self.z, SIGNATURE), strict=True)
            ]
        )
        conflict = (
            distress * k * (final**8 * pos(med(a[usual])) / 2 - a)
            + k * pos(-p) / 2
            + (p > 0) * pos(-med(p[usual]))
            + pos(curvature - pos(med(curvature[usual]))) / 2
            + pos(r - max(1, med(r[usual]))) / 2
        )
        conflict = conflict / O - kappa * ~held - G / d
        foreign = -distress * np.log(first) / np.log(G)
        delta = MU**2 * delta0 + (1 - MU**2) * above(-a_signs) if many else delta0
        spread = EPS + G / d + K * med(abs(above(delta))[usual])
        discord = (1 - kappa) * (above(delta) - kappa) / spread * many
        direction = np.max([conflict, foreign, discord], axis=0)
        stake = np.exp(c)[direction > 1 / 2].sum() / np.exp(c).sum()
        direction = np.where(held, direction, direction * min(1, stake / T))
        centre = np.sort(statistics, axis=0)[(n - 1) // 2]
        others = [np.log(e) / np.log(G), norm(statistics - centre, axis=1) / (G * norm(centre))]
        t = np.max([direction, *others], axis=0) * (n >= FEWEST)

        # 4. Flags
        s = np.clip(np.maximum(t, MU * s0 + held * t / 2), 0, K)
        s = np.where(s > np.sort(s)[n // 2], s, np.minimum(s, 1 / 2))
        rank = K * (s >= 1) + r + (x - c) + abs(np.log(e)) - (c + y)
        same = (cos > 1 + ROUNDING - med(1 - a[usual]) / COPY) & (d > G)
        copy = [any(same[i, j] and (rank[j], j) < (rank[i], i) for j in range(n)) for i in range(n)]
        s = np.maximum(s, copy)
        flagged = s >= 1

        # 5. Weights
        w = np.exp(c) * ~flagged
        o, b = o0, b0
        if many:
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
        return w, f, s, np.exp(med(x[usual])), exposure
