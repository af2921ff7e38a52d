"""Which plan is best among those under a limit on the loss."""

from collections.abc import Callable
from dataclasses import dataclass

from bitwright.records import AnalysisConfig
from bitwright.stages.choose.program import UNLIMITED, Point, Program, Totals

_NEAR_FASTEST = 1.1
"""A plan may be 15% slower than the fastest. The rest of that is kept back for what timings miss."""


@dataclass(frozen=True)
class Preference:
    program: Program
    config: AnalysisConfig
    prefer: str
    drop: Callable[[float], float]
    """From a loss to the share of the metric that it costs."""

    def _prices(self, loss: float, nbytes: float, planned: float, limit: float) -> Totals:
        """From prices for the whole limit, the whole float file and the whole float latency."""
        program = self.program
        return Totals(
            loss / max(limit, 1e-300), nbytes / program.costs.float_bytes, planned / program.float_seconds
        )

    def _gains(self, point: Point) -> tuple[float, float]:
        return self.program.costs.float_bytes / point.nbytes, self.program.float_seconds / point.planned

    def efficiency(self, point: Point) -> float:
        return self.config.efficiency(1 - self.drop(point.loss), *self._gains(point))

    def best(self, loss: float) -> Point | None:
        limits = UNLIMITED._replace(loss=loss)
        if self.prefer == "size":
            return self.program.solve(self._prices(1e-4, 1, 1e-3, loss), limits)
        fastest = self.program.solve(self._prices(1e-3, 0.1, 1, loss), limits)
        if self.prefer == "speed" or fastest is None:
            return fastest
        return self._most_efficient(fastest, limits._replace(planned=_NEAR_FASTEST * fastest.planned))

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
                    nbytes=0.997 * self.program.costs.float_bytes / caps.max_size_reduction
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
            limits = limits._replace(planned=_NEAR_FASTEST * fastest.planned)
        return self.program.safest(limits)
