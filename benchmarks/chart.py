"""Draws a chart of how long each contender takes over one extraction."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import scenarios
from benchmarks.figures import Results, Spread, TimedBatch
from benchmarks.scenarios import OURS, TITLES, ScenarioName
from benchmarks.targets import speed_ratio

PEERS = {
    ScenarioName.EXTRACTION: (scenarios.LLAMA_SERVER, scenarios.LLAMA_CPP_PYTHON),
    ScenarioName.EXTRACTION_4: (scenarios.LLAMA_SERVER,),
    ScenarioName.EXTRACTION_TRANSFORMERS: (scenarios.XGRAMMAR,),
}
# Middle tones on no background, for light and dark pages alike.
_INK, _OUR_BAR, _PEER_BAR = "#757e89", "#8670e0", "#8b949e80"
_STYLE: dict[Any, Any] = {"font.size": 10, "text.color": _INK, "ytick.labelcolor": _INK, "svg.hashsalt": "chart"}


def draw(results: Results, path: Path) -> None:
    shown = [scenario for scenario in PEERS if scenario in results.scenarios]
    heights = [1 + len(PEERS[scenario]) for scenario in shown]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, 0.6 + 0.3 * sum(heights) + 0.45 * len(shown)))
        figure.set_layout_engine("constrained", hspace=0.08, w_pad=0.1, h_pad=0.08)
        panels = figure.subplots(len(shown), height_ratios=heights, squeeze=False)[:, 0]
        for panel, scenario in zip(panels, shown, strict=True):
            _draw_scenario(panel, results, scenario)
        figure.supxlabel(_caption(results), x=0.01, ha="left", fontsize=8)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_scenario(panel: Axes, results: Results, scenario: ScenarioName) -> None:
    peers = PEERS[scenario]
    names = [OURS, *peers]
    seconds = [
        Spread.of(map(TimedBatch.seconds_per_reply, results.scenarios[scenario][name].timings)).median for name in names
    ]
    labels = [f"{value:.2f} s" for value in seconds]
    labels[0] += f", {speed_ratio(results, scenario, peers[0]).median:.1f} times as fast"
    if len(peers) > 1:
        labels[0] += f" as {peers[0]}"
    bars = panel.barh(names, seconds, height=0.68, color=[_OUR_BAR, *[_PEER_BAR] * len(peers)])
    panel.bar_label(bars, labels, padding=6)
    panel.set_title(TITLES[scenario], loc="left", fontsize=10, fontweight="bold")
    panel.set(xlim=(0, max(1.12 * max(seconds), 2.4 * seconds[0])), ylim=(len(names) - 0.5, -0.5), xticks=[])
    panel.tick_params(length=0, pad=8)
    panel.spines[:].set_visible(False)


def _caption(results: Results) -> str:
    """Names each llama.cpp build's widest instructions, since they can differ and decide much."""
    lines = [f"Median seconds for one record. {results.setup['Model']}; {results.setup['Hardware']}."]
    builds = [
        f"{name.split()[0]} for {[word for word in features.split() if word.startswith(('SSE', 'AVX'))][-1]}"
        for name, features in results.builds.items()
        if name.startswith("llama") and "SSE" in features
    ]
    if builds:
        lines.append(f"Built: {', '.join(builds)}. Gramarye runs on llama-cpp-python's build.")
    return "\n".join(lines)
