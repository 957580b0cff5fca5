"""The equations of docs/backdoors.md in float64, a client at a time, with no shortcuts."""

import numpy as np

TAU, NARROWEST, STEPS, REMEMBERED = 8, 4, 6, 8


def unit(x):
    return x / (np.linalg.norm(x) or 1)


def upper_median(values):
    return sorted(values)[len(values) // 2]


class Literal:
    def __init__(self):
        self.remembered, self.held = [], False

    def examine(self, weights, biases, last, pushes, counts):
        """Each client's score, and the output that is withheld of each client that has one."""
        n = len(weights)
        everyone = range(n)
        self.biases, self.pushes = [unit(b) for b in biases], [unit(p) for p in pushes]
        self.held = self.held | (pushes > 0)
        rises = (np.maximum(last, 0) ** 2).sum(2)
        mean = unit(sum(unit(p @ w) for p, w in zip(pushes, last, strict=True)))
        rectified = np.linalg.norm(np.minimum(mean, 0)) < 1 / TAU
        self.raised = rectified & (rises > rises.max(1, keepdims=True) / TAU)
        self.single = [len(r) > 2 and sorted(r)[-2] <= max(r) / TAU**2 for r in rises]
        scales = self.balance([unit(d) for d in weights])

        found = [(self.gap(r), v, r) for v, r in self.search(everyone)]
        groups = [self.loud(r) for _, _, r in found]
        likeliest = max(groups, key=lambda group: len(group) * len(self.holders(group) - group))
        if len(likeliest) > 3:
            again = self.search(set(everyone) - likeliest)
            found += [(self.gap(r) / TAU**0.5, v, r) for v, r in again]
        suspect = [(v, r) for gap, v, r in sorted(found, key=lambda each: -each[0]) if gap >= TAU]
        suspect += [(v / scales, [z @ (v / scales) for z in self.z]) for v in self.remembered]
        groups = [self.loud(r) for _, r in suspect]
        if 2 * len(set().union(*groups)) >= n:
            groups = [set() for _ in suspect]
        quiet = set(everyone).difference(*groups)

        spikes = [self.spike(i, quiet) for i in everyone]
        usual_first, usual_second = (upper_median([s[k] for s in spikes]) for k in (0, 1))
        scores, withheld, alone, convicting = np.zeros(n), {}, [], set()
        for i, (first, second, output, direction) in enumerate(spikes):
            own = [k for k, group in enumerate(groups) if i in group]
            backing = {k for k in own if (unit(suspect[k][1][i]) @ output) ** 2 >= 1 / 2}
            bar = TAU if backing else TAU * max(n, sum(counts) / counts[i])
            taught = (pushes[i] > 0) | (np.argmax(self.pushes, axis=0) == i)
            if (np.delete(self.held, i, axis=0).sum(0)[taught] <= 1).any():
                bar *= TAU**0.5
            witnesses = (self.holders({i}) & quiet) - {i}
            if first > usual_first and witnesses and self.off_bias(i, output) >= TAU**-2:
                strength = first / usual_first * first / second * min(1, usual_second / second)
                scores[i] = max(0, np.log(strength)) / np.log(bar)
            if scores[i] >= 1:
                convicting |= backing
                alone += [] if own else [direction]
            elif own and second < TAU**0.5 * usual_second:
                withheld[i] = unit(weights[i] @ (suspect[own[0]][0] * scales))

        for v in alone + [suspect[k][0] for k in sorted(convicting, reverse=True)]:
            v = unit(v * scales)
            self.remembered = [old for old in self.remembered if abs(old @ v) < 1 / 2] + [v]
            self.remembered = self.remembered[-REMEMBERED:]
        return scores, withheld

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
            self.z.append(unit(d * scales * np.minimum(1, np.sort(lengths)[-NARROWEST] / lengths)))
        return scales

    def moment(self, clients, ridges):
        width = self.z[0].shape[1]
        return sum(self.z[j].T @ self.z[j] for j in clients) + ridges * np.eye(width) / width

    def search(self, reference):
        inverse, n = np.linalg.inv(self.moment(reference, len(reference))), len(self.z)
        for start in range(n):
            output, weights = np.linalg.svd(self.z[start])[0][:, 0], np.eye(n)[start]
            for step in range(STEPS):
                parts = [w * (output @ z) for w, z in zip(weights, self.z, strict=True)]
                pattern, responses = sum(parts), []
                for z, part in zip(self.z, parts, strict=True):
                    rest = pattern - part
                    responses.append(z @ inverse @ rest / (np.sqrt(rest @ inverse @ rest) or 1))
                agreement = np.array(responses) @ output
                if step == 0:
                    agreement[start] = agreement.max()
                weights = unit(np.maximum(agreement, 0) ** 2)
                if step > 0:
                    output = unit(weights @ np.array(responses))
            yield inverse @ pattern, responses

    def holders(self, clients):
        pushes = np.array(self.pushes)[sorted(clients)]
        taught = max(
            range(pushes.shape[1]), key=lambda c: (sum(pushes[:, c] > 0), sum(pushes[:, c]))
        )
        common = self.raised[:, taught].mean() > 1 / 2
        return set(np.flatnonzero(self.held[:, taught] | self.raised[:, taught] & common).tolist())

    def off_bias(self, i, response):
        return 1 if self.single[i] else 1 - (unit(response) @ self.biases[i]) ** 2

    def loud(self, responses):
        energy = [r @ r for r in responses]
        above = {i for i, e in enumerate(energy) if e >= TAU * upper_median(energy)}
        varying = sum(energy[i] * self.off_bias(i, responses[i]) for i in above)
        if TAU * varying < sum(energy[i] for i in above):
            return set()
        return {
            i
            for i in above
            if all(
                sum(TAU * energy[j] <= energy[i] for j in self.holders(group)) >= 2
                for group in ({i}, above)
            )
        }

    def gap(self, responses):
        energy, loud = [r @ r for r in responses], self.loud(responses)
        order = np.argsort(energy)[::-1].tolist()
        splits = [m for m in range(1, (len(order) + 1) // 2) if len(loud & set(order[:m])) >= 2]
        return max((energy[order[m - 1]] / energy[order[m]] for m in splits), default=0)

    def spike(self, i, quiet):
        inverse = np.linalg.inv(self.moment(quiet - {i}, len(quiet)))
        values, vectors = np.linalg.eigh(self.z[i] @ inverse @ self.z[i].T)
        return values[-1], values[-2], vectors[:, -1], inverse @ (vectors[:, -1] @ self.z[i])
