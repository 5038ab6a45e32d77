import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import tiny
import yaml

import clipld
from clipld.config.schema import SourceConfig
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.reporting.html import render_run_report, render_sweep_report, run_charts
from clipld.reporting.html.run_data import load_run_data

pytestmark = pytest.mark.filterwarnings("error:::matplotlib", "error:::clipld.reporting.html")

UNSAFE_TEXT = '<script src="http://localhost/x.js"></script> $\\frac{$ {{ 7 * 7 }} 猫'
HYPERPARAMETERS = ("visual_lr", "text_lr", "visual_layer_decay", "text_layer_decay")
LAYER_CHARTS = {"learning_rates", "weight_changes"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.source = source.encode().decode()  # raises on surrogates
        self.feed(self.source)
        self.charts = {tag["id"] for tag in self.find_all("figure")}
        self.sections = {tag["id"] for tag in self.find_all("section")}
        self.match_flags = [
            t["aria-label"] == "match" for t in self.find_all("i") if "aria-label" in t
        ]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def read_report_inputs(directory):
    config = yaml.safe_load((directory / "config.yaml").read_bytes())
    return tiny.read_summary(directory), config, directory / "events.jsonl"


def render_report(directory, val=None):
    return Page(render_run_report("run", *read_report_inputs(directory), val))


def read_index(source):
    return read_dataset(str(source), "--val-data", SourceConfig(), SkipLog(0.05))


def add_events(directory, event, *events):
    with (directory / "events.jsonl").open("a") as file:
        file.writelines(
            json.dumps({"event": event, "time": ""} | fields) + "\n" for fields in events
        )


def update_summary(directory, **fields):
    summary = {k: v for k, v in (tiny.read_summary(directory) | fields).items() if v is not None}
    (directory / "summary.json").write_text(json.dumps(summary))


def make_steps(numbers, loss=1.0):
    return [{"step": n, "loss": loss, "grad_norm": loss, "clip_limit": None} for n in numbers]


def make_examples(val, matches):
    """Return five hits for text 0, of which the first `matches` are correct."""
    correct, incorrect = val.image_ids[val.text_ids == 0], val.image_ids[val.text_ids != 0]
    return [{"text": 0, "images": np.append(correct[:matches], incorrect[: 5 - matches]).tolist()}]


def get_chart_lines(directory, monkeypatch, chart):
    monkeypatch.setattr("clipld.reporting.html.plotting.render_svg", lambda axes: axes)
    return run_charts.render_charts(load_run_data(*read_report_inputs(directory)))[chart].lines


@pytest.fixture(scope="module")
def completed_run(model_name, class_directory, val_directory, tmp_path_factory):
    data = {"train_data": class_directory, "val_data": val_directory, "workers": 0}
    length = {"max_steps": 4, "batch_size": 8, "select": "last"}
    logs = tmp_path_factory.mktemp("logs")
    result = clipld.finetune(model=model_name, output_dir=logs, device="cpu", **data, **length)
    return result.folder


@pytest.fixture
def run(completed_run, tmp_path):
    for name in ("summary.json", "events.jsonl", "config.yaml"):
        shutil.copy(completed_run / name, tmp_path)
    return tmp_path


@pytest.fixture
def empty_run(run):
    """A run that failed before its first evaluation or step."""
    start = tiny.read_events(run, "start")
    (run / "events.jsonl").write_text("")
    add_events(run, "start", *start)
    update_summary(run, status="failed", steps=0, selected_step=None, before=None, after=None)
    return run


@pytest.fixture
def val(val_directory):
    return read_index(val_directory)


def test_report_is_self_contained(run, val):
    plan = tiny.read_events(run, "start")[0]["plan"]
    add_events(run, "movement", {"layers": [row | {"moved": 0.01234} for row in plan]})
    add_events(
        run, "eval", {"step": 0, "score": 1, "weights": "raw", "examples": make_examples(val, 1)}
    )
    add_events(
        run, "mix", *({"share": s, "score": 90 * s, "retained": 60 - 9 * s} for s in (1, 0, 0.5))
    )
    retained = {"retained_before": {"score": 60.0}, "retained_after": {"score": 55.5}}
    update_summary(run, selected_share=0.5, **retained)
    page = render_report(run, val)

    assert page.charts == {"score", "loss", "grad_norm", "tower_norms", "retention"} | LAYER_CHARTS
    assert page.sections == {"queries", "metrics", "interpolation", "layers", "stability"}
    for text in ("-4.50 points", "1.234%", "0.5 (selected)", "threshold"):
        assert text in page.text
    assert f"{tiny.read_summary(run)['after']['score']:.2f}" in page.text
    links = [v for _, tag in page.tags for k, v in tag.items() if k.endswith(("src", "href"))]
    assert links and all(link.startswith(("#", "data:image/jpeg")) for link in links)
    assert not page.find_all("script")


def test_report_is_isolated_from_caller_rcparams(run):
    expected = render_report(run).source
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        settings = matplotlib.rcParams.copy()
        assert render_report(run).source == expected
        assert matplotlib.rcParams.copy() == settings


def test_import_does_not_load_matplotlib():
    code = "import sys, clipld.reporting.html; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("weights", "alpha", "matches"), [("raw", 1.0, 2), ("average", 1.0, 3), ("raw", 0.5, 4)]
)
def test_queries_use_selected_weights(empty_run, val, weights, alpha, matches):
    evals = [(0, "raw", 1), (2, "raw", 0), (2, "raw", 2), (2, "average", 3), (4, "raw", 5)]
    for step, kind, count in evals:
        add_events(
            empty_run,
            "eval",
            {"step": step, "weights": kind, "examples": make_examples(val, count)},
        )
    add_events(empty_run, "mix", {"share": 0.5, "retained": 50, "examples": make_examples(val, 4)})
    update_summary(empty_run, selected_step=2, selected_weights=weights, selected_share=alpha)
    assert render_report(empty_run, val).match_flags == [
        n < count for count in (1, matches) for n in range(5)
    ]


def test_user_text_is_escaped_and_missing_image_has_placeholder(empty_run, class_directory):
    names = ["a.png", '"><b>.png', "missing.png"]
    for name in names:
        shutil.copy(class_directory / "red/0.png", empty_run / name)
    rows = [(name, UNSAFE_TEXT) for name in names] + [("a.png", "red")]
    val = read_index(tiny.write_table(empty_run / "val.csv", rows))
    (empty_run / "missing.png").unlink()
    add_events(empty_run, "eval", {"step": 0, "examples": [{"text": 0, "images": [0, 1, 2]}]})
    add_events(empty_run, "incident", {"step": 1, "message": UNSAFE_TEXT, "folder": "incidents/1"})
    update_summary(empty_run, error=UNSAFE_TEXT + "\udcff")
    page = render_report(empty_run, val)

    assert page.text.count(UNSAFE_TEXT) == 3 and not page.find_all("script")
    assert {image["alt"] for image in page.find_all("img")} == set(names[:2])
    assert page.text.count("cannot be read") == 1


def test_missing_shard_has_placeholders(empty_run, class_directory):
    val = read_index(
        tiny.write_shards(
            empty_run / "shards", class_directory, tiny.make_caption_rows(class_directory)[:6]
        )
    )
    shutil.rmtree(empty_run / "shards")
    add_events(empty_run, "eval", {"step": 0, "examples": [{"text": 0, "images": [0, 1]}]})
    assert render_report(empty_run, val).text.count("cannot be read") == 2


def test_run_without_finite_steps_shows_error_and_plan(empty_run, val):
    update_summary(empty_run, error="The disk is full.")
    assert render_report(empty_run, val).charts == {"learning_rates"}
    add_events(empty_run, "step", *make_steps([1, 2], loss=None))
    with (empty_run / "events.jsonl").open("a") as file:
        file.write('{"event": "step", "ti')
    page = render_report(empty_run, val)
    assert (page.charts, page.sections) == ({"learning_rates"}, {"layers"})
    assert "The disk is full." in page.text and "Validation score" not in page.text


@pytest.mark.parametrize(
    "error", [None, "Trial 2 pruned at step 7: score 1.00 is below the median."]
)
def test_pruned_trial_is_not_shown_as_failure(empty_run, error):
    update_summary(empty_run, status="pruned", steps=7, skipped_steps=1, error=error)
    page = render_report(empty_run)
    assert "at step 7" in page.text and "1 step skipped" in page.text
    classes = {name for _, tag in page.tags for name in tag.get("class", "").split()}
    assert "pruned" in classes and "failed" not in classes


@pytest.mark.parametrize("lrs", [[0.0], [0.0, *(0.5**n for n in range(60))]])
def test_layer_charts_handle_missing_tower_and_extreme_values(empty_run, lrs):
    names = ["all"] if len(lrs) == 1 else [f"block.{n}" for n in range(len(lrs))]
    plan = [{"tower": "text", "layer": n, "lr": lr} for n, lr in zip(names, lrs, strict=True)]
    add_events(empty_run, "start", {"plan": plan})
    add_events(
        empty_run, "movement", {"layers": [row | {"moved": row["lr"] or None} for row in plan]}
    )
    page = render_report(empty_run)
    assert page.charts == ({"learning_rates"} if len(lrs) == 1 else LAYER_CHARTS)
    assert "the visual tower is not trained" in page.text and f"text {names[-1]}" in page.text


def test_discarded_steps_are_plotted_separately(empty_run, monkeypatch):
    add_events(empty_run, "step", *make_steps([1, 2]), *make_steps([3, 4], loss=1e30))
    add_events(
        empty_run,
        "rollback",
        {"step": 4, "to_step": 2, "lr_scale": 0.1, "message": "loss diverged"},
    )
    add_events(empty_run, "step", *make_steps([3, 4, 5, 6]))
    add_events(empty_run, "resume", {"step": 5, "folder": "checkpoints/1"})
    add_events(empty_run, "step", *make_steps([6, 7]))
    assert (
        "Rolled back to step 2, at 0.1 times the learning rates: loss diverged."
        in render_report(empty_run).text
    )

    discarded, final, rollbacks = get_chart_lines(empty_run, monkeypatch, "loss")
    np.testing.assert_array_equal(discarded.get_xdata(), [3, 4, np.nan, 6])
    assert final.get_xydata().tolist() == [[step, 1.0] for step in range(1, 8)]
    assert list(rollbacks.get_xdata()) == [4]


def test_downsampling_bounds_size_and_preserves_spike(empty_run, monkeypatch):
    losses = np.random.default_rng(0).uniform(1, 2, 100_000)
    losses[54_321] = 1e4
    add_events(
        empty_run, "step", *(make_steps([n], loss)[0] for n, loss in enumerate(losses.tolist()))
    )
    add_events(
        empty_run, "incident", *({"step": n, "message": "NaN."} for n in range(0, 100_000, 20))
    )
    page = render_report(empty_run)
    assert len(page.source) < 200_000 and "4,980 more" in page.text
    assert [54_321, 1e4] in get_chart_lines(empty_run, monkeypatch, "loss")[1].get_xydata().tolist()


def make_trial(number, status, scores):
    params = dict(zip(HYPERPARAMETERS, (10.0 ** -(number + 3), 0.0, 0.8, 1.0), strict=True))
    score = scores[-1][1] if status == "completed" else None
    outcome = {"status": status, "scores": scores, "steps": 50, "score": score}
    return {"number": number, "params": params, **outcome}


def render_sweep(best, trials):
    sweep = {"steps": 50, "budget_runs": 6, "spent_runs": 5.6, "before": 34.1}
    return Page(render_sweep_report("sweep", sweep | {"best": best, "trials": trials}))


def test_sweep_report_lists_trials():
    trials = [
        make_trial(0, "completed", [[25, 70.0], [50, 80.0]]),
        make_trial(1, "pruned", [[25, 40.0]]),
        make_trial(2, "diverged", [[25, None]]),
        make_trial(3, "completed", [[25, 90.0], [50, 95.1]]),
        make_trial(4, "running", [[25, 85.0]]),
    ]
    page = render_sweep(3, trials)
    assert page.charts == {"curves", *HYPERPARAMETERS}
    for text in ("+61.00 points", "0 (defaults)", "3 (best)", "1.00e-06", "diverged"):
        assert text in page.text


def test_sweep_report_without_completed_trial():
    assert render_sweep(None, []).charts == set()
    page = render_sweep(None, [make_trial(0, "diverged", [])])
    assert page.charts == set(HYPERPARAMETERS) and "No trial has completed" in page.text
