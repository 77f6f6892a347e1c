"""Timing rivals until other work on the machine cannot explain which of them is ahead."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from blade_opt.pipeline.context import Context
from blade_opt.timing import Schedule, percentile, race

_FIRST_ROUND = Schedule(iterations=3, warmup=1, duration=0.03)
_LATER_ROUND = Schedule(iterations=6, warmup=0, duration=0.1)
_MOST_EXTRA_ROUNDS = 12
_SHARE = 0.1  # other work only ever adds time, so a low rank is steadier than the median
_CLEAR, _ALIKE = 1.15, 1.05  # ratios between times

Run = Callable[[], object]


@dataclass
class _Timings:
    milliseconds: list[float]
    rounds: int = 1

    @property
    def typical(self) -> float:
        return percentile(self.milliseconds, 100 * _SHARE)

    @property
    def bounds(self) -> tuple[float, float]:
        """Of the typical time: the timings two standard errors of its rank to either side."""
        ranked, count = sorted(self.milliseconds), len(self.milliseconds)
        rank, error = count * _SHARE, 2 * math.sqrt(count * _SHARE * (1 - _SHARE))
        high = ranked[min(count - 1, math.ceil(rank + error))]
        if rank < error:  # too few to have met an undisturbed call for sure
            return ranked[0] - (high - ranked[0]), high
        return ranked[int(rank - error)], high

    def could_beat(self, leader: "_Timings", ratio: float) -> bool:
        return self.bounds[0] * ratio < leader.bounds[1]

    @property
    def is_steady(self) -> bool:
        return not self.could_beat(self, _CLEAR)


def typical_milliseconds(name: str, run: Run, context: Context) -> float:
    return _Timings(race({name: run}, context.device, _FIRST_ROUND)[name]).typical


def settle(runs: Mapping[str, Run], context: Context) -> tuple[dict[str, float], bool]:
    """Typical milliseconds, and whether a rival may still be clearly faster than the fastest."""
    first = race(runs, context.device, _FIRST_ROUND)
    timings = {name: _Timings(each) for name, each in first.items()}

    def leader() -> _Timings:
        return min(timings.values(), key=lambda each: each.typical)

    def rivals(matters: Callable[[_Timings, _Timings], bool]) -> list[str]:
        """Those that matter and the leader, or none if there is only the leader."""
        best = leader()
        names = [name for name, each in timings.items() if each is best or matters(each, best)]
        return names if len(names) > 1 else []

    def run_again(names: list[str]) -> None:
        for name, more in race({n: runs[n] for n in names}, context.device, _LATER_ROUND).items():
            timings[name].milliseconds += more
            timings[name].rounds += 1

    if close := rivals(lambda each, best: each.typical <= best.typical * _CLEAR):
        run_again(close)
    for _ in range(_MOST_EXTRA_ROUNDS):
        names, start = rivals(_is_unsettled), time.monotonic()
        seconds = sum(timings[name].typical for name in names) * _LATER_ROUND.iterations / 1e3
        if not names or seconds >= min(context.patience, context.seconds_left):
            break
        run_again(names)
        context.patience -= time.monotonic() - start
    in_doubt = bool(rivals(lambda each, best: each.could_beat(best, _CLEAR)))
    return {name: each.typical for name, each in timings.items()}, in_doubt


def _is_unsettled(rival: _Timings, leader: _Timings) -> bool:
    disturbed = not (rival.is_steady and leader.is_steady)  # one short round may meet nothing else
    return (disturbed and rival.rounds == 1) or rival.could_beat(leader, _ALIKE)
