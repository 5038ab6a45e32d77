"""HTML reports of runs and sweeps. Each is one page without scripts or network requests."""

import math
from pathlib import Path
from typing import Any

import jinja2

from clipld.data.index import DatasetIndex
from clipld.data.pixel_values import PixelRange
from clipld.errors import format_count
from clipld.reporting.html.run_data import collect_queries, load_run_data


def render_run_report(
    name: str,
    summary: dict,
    config: dict,
    events_file: Path,
    validation: DatasetIndex | None,
    pixel_range: PixelRange | None = None,
) -> str:
    """Render a run's parsed summary.json and config.yaml. `validation` supplies the thumbnails."""
    from clipld.reporting.html.run_charts import render_charts  # matplotlib is slow to import

    run = load_run_data(summary, config, events_file)
    queries = collect_queries(run, validation, pixel_range) if validation is not None else []
    return _render_page("run", name=name, **vars(run), charts=render_charts(run), queries=queries)


def render_sweep_report(name: str, sweep: dict) -> str:
    """Render a sweep's parsed sweep.json."""
    from clipld.reporting.html.sweep_charts import render_charts

    return _render_page("sweep", name=name, sweep=sweep, charts=render_charts(sweep))


def _render_page(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _format_number, "count_of": format_count}
    page = environment.get_template(f"{template}.html").render(context)
    # File names that are not UTF-8 contain surrogates, which cannot be encoded.
    return page.encode(errors="replace").decode()


def _format_number(value: Any, spec: str = ".2f") -> str:
    is_finite = isinstance(value, int | float) and math.isfinite(value)
    return format(value, spec) if is_finite else "\N{EN DASH}"
