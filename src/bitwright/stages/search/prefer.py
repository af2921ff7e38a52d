"""Which plan is best among those under a limit on the loss."""

from collections.abc import Callable
from dataclasses import dataclass

from bitwright.records import AnalysisConfig
from bitwright.stages.search.program import UNLIMITED, Point, Program, Totals

_NEAR_FASTEST = 1.1
"""A plan may be 15% slower than the fastest. The rest of that is kept back for what estimates miss."""
_TIME_IN_BYTES = 2
"""Set by hand: where the budget is spent, a percent of the time is worth so many of the size."""


@dataclass(frozen=True)
class Preference:
    program: Program
    config: AnalysisConfig
    prefer: str
    drop: Callable[[float], float]
    """From a loss to the share of the metric that it costs."""
    spends: bool = False
    """Without a config there is no efficiency to rank by: all of the budget buys size and speed."""

    def _prices(self, loss: float, nbytes: float, seconds: float, limit: float) -> Totals:
        """From prices for the whole limit, the whole float file and the whole float latency."""
        program = self.program
        return Totals(
            loss / max(limit, 1e-300),
            nbytes / program.costs.in_float.nbytes,
            seconds / program.costs.in_float.seconds,
        )

    def _gains(self, point: Point) -> tuple[float, float]:
        return (
            self.program.costs.in_float.nbytes / point.nbytes,
            self.program.costs.in_float.seconds / point.seconds,
        )

    def efficiency(self, point: Point) -> float:
        return self.config.efficiency(1 - self.drop(point.loss), *self._gains(point))

    def best(self, loss: float) -> Point | None:
        """Where integer kernels hold most weights, the default keeps under the float model's peak too."""
        found, costs = self._best(limits := UNLIMITED._replace(loss=loss)), self.program.costs
        if found and self.prefer == "balanced" and found.memory > costs.in_float.memory:
            held = sum(
                x.costs[x.unchanged].nbytes for name, x in costs.layers.items() if found.choices[name].integer
            )
            if 2 * held > costs.in_float.nbytes:
                return self._best(limits._replace(memory=costs.in_float.memory)) or found
        return found

    def _best(self, limits: Totals) -> Point | None:
        if self.prefer == "size":
            return self.program.solve(self._prices(1e-4, 1, 1e-3, limits.loss), limits)
        fastest = self.program.solve(self._prices(1e-3, 0.1, 1, limits.loss), limits)
        if self.prefer == "speed" or fastest is None:
            return fastest
        limits = limits._replace(seconds=_NEAR_FASTEST * fastest.seconds)
        if not self.spends:
            return self._most_efficient(fastest, limits)
        smaller, faster = self._gains(fastest)
        return (
            self.program.solve(self._prices(1e-4, smaller, _TIME_IN_BYTES * faster, limits.loss), limits)
            or fastest
        )

    def _most_efficient(self, fastest: Point, limits: Totals) -> Point:
        """Efficiency is not linear, so take the best of the plans that its slopes and its caps point to."""
        weights, caps = self.config.efficiency_weights, self.config.normalization_factors
        smaller, faster = self._gains(fastest)
        smaller = min(1.5 * smaller, caps.max_size_reduction)
        by_size = weights.size * smaller**2 / caps.max_size_reduction
        by_speed = (
            weights.speed * faster**2 / caps.max_speed_improvement * (faster < caps.max_speed_improvement)
        )
        points = [fastest]
        for share in (1, 0.4, 0.1, 0.01):
            loss = share * limits.loss
            prices = self._prices(
                weights.accuracy * self.drop(loss) * 0.1, by_size + 1e-6, by_speed + 1e-6, loss
            )
            if (found := self.program.solve(prices, limits._replace(loss=loss))) is None:
                break
            if self._gains(found)[0] > caps.max_size_reduction:  # fewer bytes earn nothing more
                prices = self._prices(weights.accuracy * self.drop(loss), 1e-6, by_speed, loss)
                capped = limits._replace(
                    nbytes=0.997 * self.program.costs.in_float.nbytes / caps.max_size_reduction
                )
                points += [found, self.program.solve(prices, capped) or found]
                break
            points.append(found)
            if share < 1 and self.efficiency(found) < self.efficiency(points[-2]):
                break
        if safest := self.program.safest(limits) if weights.size < 0.05 * weights.accuracy else None:
            points.append(safest)
        return max(points, key=lambda point: (round(self.efficiency(point), 9), -point.nbytes))

    def within(self, nbytes: float) -> Point | None:
        """The most accurate plan of at most this size; with `speed`, among the nearly fastest of them."""
        limits = UNLIMITED._replace(nbytes=nbytes)
        if self.prefer == "speed" and (fastest := self.program.solve(Totals(0, 0, 1), limits)):
            limits = limits._replace(seconds=_NEAR_FASTEST * fastest.seconds)
        return self.program.safest(limits)
