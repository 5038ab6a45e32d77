"""The charts of a sweep's report."""

from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes

from clipld.reporting.html import plotting
from clipld.reporting.html.plotting import BLUE, GRAY, ORANGE, RED, SILVER

type StoredTrial = dict[str, Any]

HYPERPARAMETERS = ("visual_lr", "text_lr", "visual_layer_decay", "text_layer_decay")
_STYLES: dict[str, dict[str, Any]] = {  # in drawing order
    "pruned": {"c": SILVER, "marker": "o", "mfc": "white", "mec": GRAY, "ms": 5, "lw": 1},
    "diverged": {"c": RED, "marker": "x", "ms": 6, "lw": 1},
    "completed": {"c": GRAY, "marker": "o", "ms": 5, "lw": 1},
    "running": {"c": SILVER, "marker": ".", "lw": 1},  # the last trial of an interrupted sweep
    "defaults": {"c": ORANGE, "marker": "s", "ms": 6},
    "best": {"c": BLUE, "marker": "*", "ms": 11},
}


def render_charts(sweep: dict[str, Any]) -> dict[str, str]:
    """Return SVG by chart name, omitting charts without data."""
    labels = {0: "defaults", sweep["best"]: "best"}
    groups: dict[str, list[StoredTrial]] = {label: [] for label in _STYLES}
    for trial in sweep["trials"]:
        groups[labels.get(trial["number"], trial["status"])].append(trial)
    with matplotlib.style.context(plotting.REPORT_STYLE):
        charts = {name: _plot_hyperparameter(name, groups) for name in HYPERPARAMETERS}
        charts["curves"] = _plot_score_curves(groups)
        return {name: plotting.render_svg(axes) for name, axes in charts.items() if axes}


def _get_scores(trial: StoredTrial) -> list[list[float]]:
    return [[step, score] for step, score in trial["scores"] if score is not None]


def _plot_score_curves(groups: dict[str, list[StoredTrial]]) -> Axes | None:
    axes = plotting.create_axes(ylabel="score")
    for label, trials in groups.items():
        for index, scores in enumerate(filter(None, map(_get_scores, trials))):
            x, y = zip(*scores, strict=True)
            axes.plot(x, y, markevery=[-1], label="" if index else label, **_STYLES[label])
    return axes if axes.lines else None


def _plot_hyperparameter(name: str, groups: dict[str, list[StoredTrial]]) -> Axes | None:
    axes, values = plotting.create_axes(f"--{name.replace('_', '-')}", "score"), []
    for label, trials in groups.items():
        if trials := [trial for trial in trials if trial["params"].get(name) is not None]:
            x, y = np.array([(trial["params"][name], _get_last_score(trial)) for trial in trials]).T
            values += list(x)
            axes.plot(x, y, ls="", label=label, **_STYLES[label])
            plotting.plot_markers(axes, x[np.isnan(y)], 0.04, **_STYLES[label])
    axes.margins(y=0.15)
    plotting.set_scale(axes, "x", np.array(values))
    return axes if values else None


def _get_last_score(trial: StoredTrial) -> float:
    if trial["score"] is not None:
        return trial["score"]
    scores = _get_scores(trial)
    return scores[-1][1] if scores and trial["status"] != "diverged" else np.nan
