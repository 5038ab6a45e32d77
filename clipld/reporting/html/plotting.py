"""Shared chart code: style, axis scales, downsampling and inline SVG output."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

BLUE, ORANGE, GREEN, RED, PURPLE = "#2563eb", "#d97706", "#0f766e", "#dc2626", "#7c3aed"
BLACK, GRAY, SILVER = "#1e293b", "#64748b", "#b6c0ce"
BUCKET_COUNT = 250  # per downsampled curve; each bucket is about two pixels wide

_RC_PARAMS = {
    "figure.figsize": (5.2, 2.8),
    # Fixed margins, because a layout engine draws the figure twice.
    **{"figure.subplot.left": 0.135, "figure.subplot.right": 0.97, "figure.subplot.wspace": 0.2},
    **{"figure.subplot.bottom": 0.17, "figure.subplot.top": 0.88, "font.size": 9.5},
    **{f"axes.spines.{side}": False for side in ("left", "top", "right")},
    **{"axes.grid": True, "axes.grid.axis": "y", "axes.axisbelow": True, "grid.color": "#e9edf3"},
    **{"axes.edgecolor": SILVER, "axes.labelcolor": GRAY, "text.color": BLACK},
    **{"xtick.color": SILVER, "xtick.labelcolor": GRAY, "ytick.color": GRAY, "ytick.major.size": 0},
    **{"legend.frameon": False, "legend.handlelength": 1.3, "legend.handletextpad": 0.4},
    **{"legend.columnspacing": 1.1, "legend.borderaxespad": 0, "legend.fontsize": 9},
    **{"lines.linewidth": 1.6, "lines.markersize": 4, "text.parse_math": False},
    "svg.fonttype": "none",
    "svg.hashsalt": "clipld",  # makes the output deterministic
}
REPORT_STYLE: list[Any] = ["default", _RC_PARAMS]  # "default" overrides the caller's rcParams


def create_axes(xlabel: str = "step", ylabel: str = "") -> Axes:
    axes = Figure().add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.locator_params(nbins=5)
    if xlabel == "step":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def set_scale(axes: Axes, axis_name: str, values: np.ndarray) -> None:
    """Use a logarithmic scale if a linear one would flatten the smaller `values`."""
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    positive = values[np.isfinite(values) & (values > 0)]
    if len(positive) and positive.max() > 25 * np.quantile(positive, 0.1):
        axes.set(**{f"{axis_name}scale": "log"})
        is_narrow = positive.max() < 1000 * positive.min()
        axis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=7))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(_format_tick)


def _format_tick(value: float, _position: float) -> str:
    if value == 0 or 0.01 <= abs(value) < 1e4:
        return f"{value:.4g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def downsample_indices(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the indices of both endpoints and of each bucket's extrema, which preserves spikes."""
    indices = np.flatnonzero(mask & np.isfinite(values))
    if len(indices) <= 2 * BUCKET_COUNT:
        return indices
    buckets = np.array_split(indices, BUCKET_COUNT)
    extrema = [b[find_index(values[b])] for b in buckets for find_index in (np.argmin, np.argmax)]
    return np.unique([indices[0], *extrema, indices[-1]])


def plot_markers(axes: Axes, x: np.ndarray, height: float, **style: Any) -> None:
    """Plot points that have no y value at `height`, a fraction of the axes' height."""
    axes.plot(x, np.full(len(x), height), ls="", transform=axes.get_xaxis_transform(), **style)


def render_svg(axes: Axes) -> str:
    """Return the figure that contains `axes` as an <svg> element."""
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1.01), ncols=5)
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.canvas.print_figure(file := io.StringIO(), format="svg", metadata=no_metadata)
    return "<svg" + file.getvalue().partition("<svg")[2]
