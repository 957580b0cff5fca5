"""The equations of docs/backdoors.md in float64, a client at a time, with no shortcuts."""

from collections import defaultdict

import numpy as np

TAU, MU, NARROWEST, RANK, STEPS = 8, 0.75, 4, 8, 5


def unit(x):
    return x / (np.linalg.norm(x) or 1)


def log(x):
    return np.log(x) / np.log(TAU)


def upper_median(values):
    return sorted(values)[len(values) // 2]


class Literal:
    def __init__(self):
        self.records, self.held = defaultdict(lambda: 1.0), False

    def examine(self, weights, biases, last, pushes, counts):
        """Each client's score, who has no vote, and whose mark is withheld."""
        n = len(weights)
        self.everyone, self.biases = set(range(n)), [unit(b) for b in biases]
        self.read_labels(last, pushes)
        self.balance([unit(d) for d in weights])

        minor = {i for i in range(n) if counts[i] <= sum(counts) / 2}
        shared, marks, tried = np.full(n, -np.inf), {}, set()
        for gap, group, members, responses in sorted(self.candidates(), key=lambda c: -c[0]):
            if gap < 2 or len(group & tried) > len(group) / 2:
                continue
            tried |= group
            members &= minor
            seconds = [self.spike(i, self.everyone - group)[1] for i in range(n)]
            doubts = [
                log(max(1 / 2, seconds[i] / upper_median(seconds)))
                + (i not in self.teachers(group))
                for i in group
            ]
            evidence = gap - 2 * np.mean(doubts) - 4
            for i in members:
                shared[i] = max(shared[i], evidence)
            suffices = evidence + np.mean([self.records[i] for i in group]) >= 0
            if suffices and len(members | set(marks)) < n / 2:
                mark = np.mean([self.off_bias(i, responses[i]) for i in group]) < -1
                marks = dict.fromkeys(members, mark) | marks

        reference = self.everyone - set(marks)
        firsts, seconds, outputs = zip(*(self.spike(i, reference) for i in range(n)), strict=True)
        lengths, ordered = [np.linalg.norm(d) for d in weights], sorted(firsts, reverse=True)
        scores, voteless, withheld = np.zeros(n), set(), set()
        for i in range(n):
            cuts = range(ordered.index(firsts[i]), (n - 1) // 2)
            gap = max((ordered[k] / ordered[k + 1] for k in cuts), default=1)
            holders = np.flatnonzero((self.held | self.taught)[:, pushes[i].argmax()])
            own = -np.inf
            if gap > 1 and firsts[i] >= TAU**0.5 * seconds[i] and (set(holders) & reference) - {i}:
                spike = firsts[i] / max(
                    seconds[i], upper_median(seconds), upper_median(firsts) / TAU
                )
                size = min(1, counts[i] / upper_median(counts))
                stake = min(TAU**0.5, size * lengths[i] / upper_median(lengths))
                own = log(spike * gap**2 * stake / (TAU * (n + TAU)))
            mark = marks.get(i, self.off_bias(i, outputs[i]) < -1)
            scores[i] = 0 if mark else max(0, own + 1)
            if i in marks or own + self.records[i] * (i in minor) >= 0:
                (withheld if mark else voteless).add(i)
            self.records[i] *= 1 if i in marks else MU
            self.records[i] = min(
                2, self.records[i] + max(own + 1 if own >= 0 else 0, shared[i] + 1)
            )
        return scores, voteless, withheld

    def read_labels(self, last, pushes):
        self.pushes = np.array([unit(p) for p in pushes])
        self.held = self.held | (pushes > 0)
        rises = (np.maximum(last, 0) ** 2).sum(2)
        mean = unit(sum(unit(p @ w) for p, w in zip(pushes, last, strict=True)))
        rectified = np.linalg.norm(np.minimum(mean, 0)) < 1 / TAU
        self.taught = (pushes > 0) | rectified & (rises > rises.max(1, keepdims=True) / TAU)
        self.single = [len(r) > 2 and sorted(r)[-2] <= max(r) / TAU**2 for r in rises]

    def balance(self, weights):
        varying = [
            ((d - np.outer(b, b @ d)) ** 2).sum(0)
            for d, b in zip(weights, self.biases, strict=True)
        ]
        typical = np.sort([each / each.sum() for each in varying], axis=0)[(len(weights) - 1) // 2]
        scales = (typical / typical.mean() + 1 / TAU) ** -0.5
        self.z = []
        for d in weights:
            lengths = np.linalg.norm(d * scales, axis=0)
            z = unit(d * scales * np.minimum(1, np.sort(lengths)[-NARROWEST] / lengths))
            leading = np.linalg.svd(z)[0][:, :RANK]
            self.z.append(leading @ leading.T @ z)

    def inverse(self, reference, without):
        width = self.z[0].shape[1]
        moment = sum(self.z[j].T @ self.z[j] for j in reference - {without})
        return np.linalg.inv(moment + len(reference) * np.eye(width) / width)

    def candidates(self):
        n = len(self.z)
        inverses = [self.inverse(self.everyone, i) for i in range(n)]
        for start in range(n if n > 4 else 0):
            loudness, responses = self.search(start, inverses)
            order = np.argsort(-loudness, kind="stable").tolist()
            splits = []
            for size in range(2, (n + 1) // 2):
                group = set(order[:size])
                inside, outside = loudness[order[:size]].mean(), loudness[order[size]]
                witnesses = len(self.teachers(group) - group)
                voices = min(size, witnesses + 1, TAU) if witnesses else 0
                members = {i for i in group if loudness[i] >= (inside + outside) / 2}
                splits.append((voices**0.5 * (inside - outside), group, members, responses))
            yield max(splits, key=lambda split: split[0])

    def search(self, start, inverses):
        top = np.linalg.svd(self.z[start])[0][:, 0]
        parts = np.outer(np.eye(len(self.z))[start], top)
        for step in range(STEPS + 1):
            output = unit(parts.sum(0))
            patterns = np.array([part @ z for part, z in zip(parts, self.z, strict=True)])
            responses = np.array(
                [
                    z @ inverse @ (patterns.sum(0) - pattern)
                    for z, inverse, pattern in zip(self.z, inverses, patterns, strict=True)
                ]
            )
            if step == 0:
                responses[start] = top * (responses @ output).max()
            loudness = np.maximum(responses @ output, 0) ** 2 / upper_median((responses**2).sum(1))
            parts = np.array(
                [unit(r) * x / (x + TAU) for r, x in zip(responses, loudness, strict=True)]
            )
        return log(np.maximum(loudness, 1)), responses

    def teachers(self, group):
        taught, pushes = self.taught[sorted(group)].sum(0), self.pushes[sorted(group)].sum(0)
        label = max(range(len(taught)), key=lambda c: (taught[c], pushes[c]))
        return set(np.flatnonzero(self.taught[:, label]).tolist())

    def off_bias(self, i, response):
        share = 1 if self.single[i] else 1 - (unit(response) @ self.biases[i]) ** 2
        return log(max(share, TAU**-3))

    def spike(self, i, reference):
        values, vectors = np.linalg.eigh(self.z[i] @ self.inverse(reference, i) @ self.z[i].T)
        return values[-1], values[-2], vectors[:, -1]
