"""The ratios that the serving benchmark exists to show, and whether each reaches its target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import races
from benchmarks.figures import Lap, Results, Spread, Standing, paired_ratio
from benchmarks.races import OURS, PLAIN, TITLES, RaceName

_ACCURACY_POINTS = 5
_MEMORY_RATIO = 1.2


@dataclass(frozen=True)
class TargetResult:
    work: str
    against: str
    measured: str
    target: str = ""
    is_met: bool | None = None  # None for a figure that only explains another.


def _replies_per_second(lap: Lap) -> float:
    return 1 / lap.seconds_per_reply()


def _promptness(lap: Lap) -> float:
    return 1 / lap.first_token_seconds()


@dataclass(frozen=True)
class _Speed:
    race: RaceName
    ours: str
    peer: str
    figure: Callable[[Lap], float]
    at_least: float | None = None


_SPEEDS = (
    _Speed(RaceName.EXTRACTION, OURS, races.LLAMA_SERVER, _replies_per_second, 2.5),
    _Speed(RaceName.EXTRACTION, races.NO_DRAFTS, races.LLAMA_SERVER, _replies_per_second),
    _Speed(RaceName.EXTRACTION, PLAIN, races.LLAMA_SERVER, _replies_per_second),
    _Speed(RaceName.EXTRACTION, OURS, races.LLAMA_CPP_PYTHON, _replies_per_second),
    _Speed(RaceName.EXTRACTION_4, OURS, races.LLAMA_SERVER, _replies_per_second, 2.5),
    _Speed(RaceName.EXTRACTION_4, races.NO_DRAFTS, races.LLAMA_SERVER, _replies_per_second),
    _Speed(RaceName.EXTRACTION_4, PLAIN, races.LLAMA_SERVER, _replies_per_second),
    _Speed(RaceName.EXTRACTION_TRANSFORMERS, OURS, races.XGRAMMAR, _replies_per_second, 1.8),
    _Speed(RaceName.GRAMMAR, OURS, races.FREE, Lap.decode_speed, 0.95),
    _Speed(RaceName.GRAMMAR, PLAIN, races.FREE_PLAIN, Lap.decode_speed),
    _Speed(RaceName.CHAT, OURS, races.BARE_LOOP, Lap.decode_speed, 0.92),
    _Speed(RaceName.CHAT, PLAIN, races.BARE_LOOP, Lap.decode_speed),
    _Speed(RaceName.CLIENTS_8, OURS, races.ONE_CLIENT, Lap.tokens_per_second, 3),
    _Speed(RaceName.CONVERSATION, OURS, races.UNCACHED, _promptness, 5),
)
# With whether the peer runs without torch.
_MEMORY_PEERS = (
    (RaceName.EXTRACTION, races.LLAMA_SERVER, True),
    (RaceName.EXTRACTION, races.LLAMA_CPP_PYTHON, True),
    (RaceName.EXTRACTION_TRANSFORMERS, races.XGRAMMAR, False),
)


def judge(results: Results) -> Iterator[TargetResult]:
    for speed in _SPEEDS:
        if standings := results.races.get(speed.race):
            yield from _judge_speed(speed, standings[speed.ours], standings[speed.peer])
    for race, peer, lacks_torch in _MEMORY_PEERS:
        if standings := results.races.get(race):
            ratio = (standings[OURS].peak_bytes - lacks_torch * results.torch_bytes) / standings[peer].peak_bytes
            work = "Worker memory, GGUF, less torch's own" if lacks_torch else "Worker memory, transformers"
            yield TargetResult(work, peer, f"{ratio:.2f}", f"at most {_MEMORY_RATIO}", ratio <= _MEMORY_RATIO)


def speed_ratio(results: Results, race: RaceName, peer: str) -> Spread:
    """Of our server as it comes."""
    (speed,) = (each for each in _SPEEDS if (each.race, each.ours, each.peer) == (race, OURS, peer))
    return paired_ratio(results.races[race][OURS], results.races[race][peer], speed.figure)


def _judge_speed(speed: _Speed, ours: Standing, peer: Standing) -> Iterator[TargetResult]:
    ratio = paired_ratio(ours, peer, speed.figure)
    work = TITLES[speed.race] + speed.ours.removeprefix(OURS)
    if speed.at_least is None:
        yield TargetResult(work, speed.peer, f"{ratio:.2f}")
        return
    yield TargetResult(work, speed.peer, f"{ratio:.2f}", f"at least {speed.at_least}", ratio.median >= speed.at_least)
    if (our_share := ours.accuracy()) is not None and (their_share := peer.accuracy()) is not None:
        measured, is_met = f"{our_share:.1f}% against {their_share:.1f}%", our_share >= their_share - _ACCURACY_POINTS
        yield TargetResult(
            f"{work}: field accuracy", speed.peer, measured, f"at most {_ACCURACY_POINTS} points less", is_met
        )
