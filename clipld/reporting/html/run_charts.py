"""The charts of a run's report. They contain no user-supplied text, so the SVG is not escaped."""

from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clipld.reporting.html import plotting
from clipld.reporting.html.plotting import BLACK, BLUE, GRAY, GREEN, ORANGE, PURPLE, RED, SILVER
from clipld.reporting.html.run_data import Event, RunData

TOWER_COLORS = {"visual": BLUE, "text": ORANGE}
TREND_POINT_COUNT = 40
_SELECTED_STYLE: dict[str, Any] = {"marker": "o", "ms": 11, "mfc": "none", "mew": 1.5, "c": BLACK}


def render_charts(run: RunData) -> dict[str, str]:
    """Return SVG by chart name, omitting charts without data."""
    with matplotlib.style.context(plotting.REPORT_STYLE):
        charts = {
            "score": _plot_score(run),
            "loss": _plot_loss(run),
            "learning_rates": _plot_layers(run.layers, "lr", 1),
            "weight_changes": _plot_layers(run.layers, "moved", 100),
            "grad_norm": _plot_grad_norm(run),
            "tower_norms": _plot_tower_norms(run),
            "retention": _plot_retention(run),
        }
        return {name: plotting.render_svg(axes) for name, axes in charts.items() if axes}


def _plot_score(run: RunData) -> Axes | None:
    evaluations = [event for event in run.events["eval"] if event.get("score") is not None]
    if len(evaluations) < 2:
        return None
    axes = plotting.create_axes()
    for weights, label, color, line in (("raw", "raw", BLUE, "-"), ("average", "EMA", GREEN, "--")):
        if events := [event for event in evaluations if event.get("weights", "raw") == weights]:
            steps, scores = _get_columns(events, "step", "score")
            marker = "o" if len(events) < 40 else ""
            _plot_curve(axes, steps, scores, label=label, c=color, ls=line, marker=marker)
    if events := run.selected_evaluations[-1:]:
        axes.plot(
            *_get_columns(events, "step", "score"), ls="", label="selected", **_SELECTED_STYLE
        )
    axes.margins(y=0.08)
    return axes


def _plot_loss(run: RunData) -> Axes | None:
    steps, loss = run.curves["step"], run.curves["loss"]
    if not np.isfinite(loss).any():
        return None
    axes = plotting.create_axes()
    indices = np.flatnonzero(_mask_final_steps(steps) & np.isfinite(loss))
    if len(indices) < 3 * TREND_POINT_COUNT:
        _plot_curve(axes, steps, loss, c=BLUE)
    else:
        _plot_curve(axes, steps, loss, c=BLUE, alpha=0.3, lw=0.8, label="per step")
        buckets = np.array_split(indices, TREND_POINT_COUNT)
        trend = [[np.median(values[bucket]) for bucket in buckets] for values in (steps, loss)]
        axes.plot(*trend, c=BLUE, label="median")
    _mark_recovery_events(axes, run)
    plotting.set_scale(axes, "y", loss)
    return axes


def _plot_grad_norm(run: RunData) -> Axes | None:
    steps, norm, limit = (run.curves[name] for name in ("step", "grad_norm", "clip_limit"))
    if not np.isfinite(norm).any():
        return None
    axes = plotting.create_axes()
    _plot_curve(axes, steps, norm, c=BLACK, lw=0.8, label="norm")
    if np.isfinite(limit).any():
        mask = _mask_final_steps(steps)
        _plot_curve(axes, steps[mask], limit[mask], c=GREEN, ls="--", lw=1.2, label="threshold")
    _mark_recovery_events(axes, run)
    plotting.set_scale(axes, "y", np.concatenate([norm, limit]))
    return axes


def _plot_tower_norms(run: RunData) -> Axes | None:
    norms = {tower: run.curves[f"{tower}_grad_norm"] for tower in TOWER_COLORS}
    if not (norms := {tower: norm for tower, norm in norms.items() if (norm > 0).any()}):
        return None
    axes, steps = plotting.create_axes(), run.curves["step"]
    for tower, norm in norms.items():
        _plot_curve(axes, steps, norm, c=TOWER_COLORS[tower], lw=0.8, alpha=0.85, label=tower)
    plotting.set_scale(axes, "y", np.concatenate(list(norms.values())))
    return axes


def _plot_layers(layers: list[Event], field: str, factor: float) -> Axes | None:
    """Plot `factor` times `field` as one bar chart per tower, with a shared y axis."""
    layers = [row for row in layers if row["tower"] in TOWER_COLORS]
    if not np.isfinite(values := factor * _get_columns(layers, field)[0]).any():
        return None
    towers = [tower for tower in TOWER_COLORS if any(row["tower"] == tower for row in layers)]
    panels = Figure().subplots(1, len(towers), sharey=True, squeeze=False)[0]
    for axes, tower in zip(panels, towers, strict=True):
        rows = [row for row in layers if row["tower"] == tower]
        # One step patch with NaN gaps renders much faster than one patch per bar.
        heights = np.nan_to_num(factor * _get_columns(rows, field)[0], posinf=0)
        edges = np.add.outer(range(len(rows)), (-0.4, 0.4)).ravel()
        bars = np.insert(heights, range(1, len(rows)), np.nan)
        axes.stairs(bars, edges, fill=True, color=TOWER_COLORS[tower], lw=0)
        ticks = np.unique(np.linspace(0, len(rows) - 1, 5).round().astype(int))
        axes.set_xticks(ticks, [rows[tick]["layer"].removeprefix("block.") for tick in ticks])
        axes.set(xlabel=f"{tower} tower", xlim=(-1.2, len(rows) + 0.2))
    panels[0].locator_params("y", nbins=5)
    plotting.set_scale(panels[0], "y", values)
    if panels[0].get_yscale() == "linear":
        panels[0].set_ylim(bottom=0)
    return panels[0]


def _plot_retention(run: RunData) -> Axes | None:
    if not run.interpolations:
        return None
    if any(event.get("score") is not None for event in run.interpolations):
        x, y, axes = "retained", "score", plotting.create_axes("retained score", "task score")
    else:
        x, y, axes = "share", "retained", plotting.create_axes("alpha", "retained score")
    axes.plot(*_get_columns(run.interpolations, x, y), "o-", c=BLUE)
    for alpha, style in (
        (0, {"label": "pretrained", "marker": "s", "ms": 6, "c": GRAY}),
        (1, {"label": "fine-tuned", "marker": "D", "ms": 6, "c": ORANGE}),
        (run.summary.get("selected_share"), {"label": "selected", **_SELECTED_STYLE}),
    ):
        if events := [event for event in run.interpolations if event["share"] == alpha]:
            axes.plot(*_get_columns(events, x, y), ls="", **style)
    before, allowance = run.summary.get("retained_before"), run.config.get("retain_allowance")
    if before and allowance is not None and allowance < before["score"]:
        draw_line = axes.axvline if x == "retained" else axes.axhline
        draw_line(before["score"] - allowance, c=RED, ls="--", lw=1, label="limit")
    axes.margins(y=0.08)
    return axes


def _get_columns(rows: list[Event], *fields: str) -> np.ndarray:
    return np.array([[row.get(field) for row in rows] for field in fields], dtype=float)


def _mask_final_steps(steps: np.ndarray) -> np.ndarray:
    """Return False for each step that a later rollback or resume discarded."""
    suffix_minimum = np.minimum.accumulate(steps[::-1])[::-1]
    return steps < np.append(suffix_minimum[1:], np.inf)


def _plot_curve(axes: Axes, steps: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Plot the final steps as one line, and the discarded steps in gray."""
    mask = _mask_final_steps(steps)
    final, discarded = (plotting.downsample_indices(values, m) for m in (mask, ~mask))
    attempts = np.cumsum(np.diff(steps, prepend=-1) <= 0)
    breaks = np.flatnonzero(np.diff(attempts[discarded])) + 1
    x, y = (np.insert(column[discarded], breaks, np.nan) for column in (steps, values))
    axes.plot(x, y, c=SILVER, lw=1, marker=style.get("marker", ""))
    if len(final) == 1:
        style["marker"] = "o"
    axes.plot(steps[final], values[final], **style)


def _mark_recovery_events(axes: Axes, run: RunData) -> None:
    for name, marker, color, y in (("incident", "x", RED, 0.04), ("rollback", "<", PURPLE, 0.97)):
        if len(steps := _get_columns(run.events[name], "step")[0]):
            buckets = steps * plotting.BUCKET_COUNT // (steps.max() + 1)
            x = steps[np.unique(buckets, return_index=True)[1]]  # at most one marker per bucket
            plotting.plot_markers(axes, x, y, marker=marker, c=color, ms=6, mew=1.4, label=name)
            axes.margins(y=0.1)
