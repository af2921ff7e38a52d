"""Which plan is best among those under a limit on the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bitwright import tuning
from bitwright.records import AnalysisConfig
from bitwright.stages.search.program import UNLIMITED, Point, Program, Totals

# Prices of the whole limit on the loss, the whole float file and the whole float latency. The small ones
# break ties.
_TIE_BREAKING_LOSS = 1e-4
_FOR_SIZE = Totals(loss=_TIE_BREAKING_LOSS, nbytes=1, seconds=1e-3)
_FOR_SPEED = Totals(loss=1e-3, nbytes=0.1, seconds=1)
_TIME_ONLY = Totals(loss=0, nbytes=0, seconds=1)

# For a config's efficiency.
_LOSS_SHARES = (1, 0.4, 0.1, 0.01)  # of the limit, under which plans are sought
_SMALLER_THAN_FASTEST = 1.5  # how much smaller they are expected to be, for the slope of the size's term
_LOSS_DISCOUNT = 0.1  # on the loss's price while it has a limit of its own
_LEAST_PRICE = 1e-6  # for a size or a time that earns nothing
_INSIDE_CAP = 0.997  # of the size that earns full efficiency, so that the real file is under it too
_NEGLIGIBLE_SIZE_WEIGHT = 0.05  # of the accuracy's weight. Under it, the safest plan is a contender
_EFFICIENCY_DIGITS = 9  # plans that agree to so many tie, and the smaller wins

_TINY = 1e-300  # keeps a limit of 0 from a division by zero


@dataclass(frozen=True)
class Preference:
    """Turns what the user prefers into prices and limits for the program.

    Attributes:
        program: The plans to choose from.
        config: With the weights and the caps of the efficiency.
        prefer: `size`, `speed` or `balanced`.
        drop: Turns a loss into the share of the metric that it costs.
        spends: Without a config there is no efficiency to rank by: all of the budget buys size and speed.
    """

    program: Program
    config: AnalysisConfig
    prefer: str
    drop: Callable[[float], float]
    spends: bool = False

    def best(self, loss: float) -> Point | None:
        """Find the preferred plan whose loss is at most this, or None if there is none.

        For a large model, `balanced` is no heavier and no slower than float, if any such plan keeps the loss.
        """
        point = self.best_at_any_cost(loss)
        costs = self.program.costs
        if point is None or self.prefer != "balanced" or not costs.is_held_to_float:
            return point
        with_room, at_most = costs.as_light_as_float, float(costs.in_float.memory)
        if self.program.most_memory < math.inf:  # the user's own limit takes their place
            with_room = at_most = math.inf
        most_seconds = tuning.AS_FAST_AS_FLOAT * costs.in_float.seconds
        if point.memory <= with_room and point.seconds <= most_seconds:
            return point
        no_heavier = UNLIMITED._replace(loss=loss, memory=at_most)
        no_slower_either = no_heavier._replace(seconds=most_seconds)
        lighter = no_slower_either._replace(memory=with_room)
        return self._best(lighter) or self._best(no_slower_either) or self._best(no_heavier) or point

    def best_at_any_cost(self, loss: float) -> Point | None:
        """Like `best`, though the plan may be heavier or slower than the float model."""
        return self._best(UNLIMITED._replace(loss=loss))

    def within(self, nbytes: float) -> Point | None:
        """Find the most accurate plan of at most this size; with `speed`, among the nearly fastest."""
        limits = UNLIMITED._replace(nbytes=nbytes)
        fastest = self.program.solve(_TIME_ONLY, limits) if self.prefer == "speed" else None
        if fastest is not None:
            limits = limits._replace(seconds=tuning.NEAR_FASTEST * fastest.seconds)
        return self.program.safest(limits)

    def _best(self, limits: Totals) -> Point | None:
        if self.prefer == "size":
            return self.program.solve(self._unit_prices(_FOR_SIZE, limits.loss), limits)
        fastest = self.program.solve(self._unit_prices(_FOR_SPEED, limits.loss), limits)
        if self.prefer == "speed" or fastest is None:
            return fastest
        limits = limits._replace(seconds=min(tuning.NEAR_FASTEST * fastest.seconds, limits.seconds))
        if not self.spends:
            return self._most_efficient(fastest, limits)
        prices = Totals(
            _TIE_BREAKING_LOSS, self._smaller(fastest), tuning.TIME_IN_BYTES * self._faster(fastest)
        )
        return self.program.solve(self._unit_prices(prices, limits.loss), limits) or fastest

    def _most_efficient(self, fastest: Point, limits: Totals) -> Point:
        """Efficiency is not linear, so take the best of the plans that its slopes and its caps point to."""
        weights = self.config.efficiency_weights
        size_cap = self.config.normalization_factors.max_size_reduction
        size_slope, speed_slope = self._slopes(fastest)
        contenders = [fastest]
        for share in _LOSS_SHARES:
            loss = share * limits.loss
            loss_price = weights.accuracy * self.drop(loss)
            prices = Totals(
                loss_price * _LOSS_DISCOUNT, size_slope + _LEAST_PRICE, speed_slope + _LEAST_PRICE
            )
            point = self.program.solve(self._unit_prices(prices, loss), limits._replace(loss=loss))
            if point is None:
                break
            previous = contenders[-1]
            contenders.append(point)
            if self._smaller(point) > size_cap:  # fewer bytes earn nothing more
                prices = Totals(loss_price, _LEAST_PRICE, speed_slope)
                at_cap = limits._replace(nbytes=_INSIDE_CAP * self.program.costs.in_float.nbytes / size_cap)
                contenders.append(self.program.solve(self._unit_prices(prices, loss), at_cap) or point)
                break
            if share < 1 and self._efficiency(point) < self._efficiency(previous):
                break

        if weights.size < _NEGLIGIBLE_SIZE_WEIGHT * weights.accuracy:
            contenders.append(self.program.safest(limits) or fastest)
        return max(contenders, key=self._rank)

    def _slopes(self, fastest: Point) -> tuple[float, float]:
        """The efficiency that the whole float file and the whole float latency are worth, near this plan."""
        weights = self.config.efficiency_weights
        caps = self.config.normalization_factors
        smaller = min(_SMALLER_THAN_FASTEST * self._smaller(fastest), caps.max_size_reduction)
        size_slope = weights.size * smaller**2 / caps.max_size_reduction
        faster = self._faster(fastest)
        speed_slope = 0.0
        if faster < caps.max_speed_improvement:
            speed_slope = weights.speed * faster**2 / caps.max_speed_improvement
        return size_slope, speed_slope

    def _unit_prices(self, prices: Totals, loss_limit: float) -> Totals:
        """From the prices of the whole limit, the whole float file and the whole float latency."""
        in_float = self.program.costs.in_float
        return Totals(
            loss=prices.loss / max(loss_limit, _TINY),
            nbytes=prices.nbytes / in_float.nbytes,
            seconds=prices.seconds / in_float.seconds,
        )

    def _smaller(self, point: Point) -> float:
        return self.program.costs.in_float.nbytes / point.nbytes

    def _faster(self, point: Point) -> float:
        return self.program.costs.in_float.seconds / point.seconds

    def _efficiency(self, point: Point) -> float:
        kept = 1 - self.drop(point.loss)
        return self.config.efficiency(kept, self._smaller(point), self._faster(point))

    def _rank(self, point: Point) -> tuple[float, float]:
        return round(self._efficiency(point), _EFFICIENCY_DIGITS), -point.nbytes
