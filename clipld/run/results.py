"""Writes the summary, model card and report when a run ends, whatever its status."""

import json
from dataclasses import replace
from typing import Any

import yaml

from clipld.config.parsing import to_plain_values
from clipld.errors import format_count
from clipld.redaction import redact_text
from clipld.reporting.html import render_run_report
from clipld.reporting.model_card import write_model_card
from clipld.reporting.summary import RunResult, describe_overlap, describe_weights
from clipld.run.directory import RunDirectory
from clipld.run.plan import RunPlan
from clipld.runtime.atomic_write import write_text_atomically
from clipld.training.events import EndEvent, WeightDriftEvent
from clipld.training.trainer import Trainer


def write_results(
    plan: RunPlan,
    trainer: Trainer,
    directory: RunDirectory,
    status: str,
    error: str | None,
    keep_card: bool,
) -> RunResult:
    state, selector = trainer.state, trainer.selector
    best, last = selector.best_candidate, selector.last_candidate
    retained_before = trainer.interpolator.initial_metrics
    result = RunResult(
        folder=directory.path,
        model_path=directory.model,
        status=status,
        error=error and redact_text(error),
        steps=state.step,
        skipped_steps=state.skipped_step_count,
        skipped_samples=plan.data.skip_log.sample_count,
        rollbacks=state.rollback_count,
        selected_step=best.step if best else None,
        selected_weights=best.weights if best else None,
        selected_share=(1.0 if best.alpha is None else best.alpha) if best else None,
        before=selector.initial_metrics,
        after=best.metrics if best else None,
        last=last.metrics if last else None,
        retained_before=retained_before,
        retained_after=(best.retained_metrics if best.step else retained_before) if best else None,
    )
    exact: dict[str, Any] = dict(trainer.final_scorer.metrics)
    if "after" in exact and best and last and best[:3] == last[:3]:
        exact["last"] = exact["after"]
    overlap: dict[str, Any] = {
        f"{name}_overlap": count or None for name, count in plan.data.split.overlap.items()
    }
    result = replace(result, **exact, **overlap)
    if plan.ranks.is_main:
        if best:
            if not keep_card:
                _write_run_card(plan, result, directory)
            drift = selector.store.compute_layer_drift(plan.layout)
            trainer.callback.handle_event(WeightDriftEvent(drift))
        trainer.callback.handle_event(EndEvent(status))
        try:
            write_report(plan, result, directory)
        finally:  # last, since a resume writes nothing once the summary says "completed"
            write_text_atomically(directory.summary_file, json.dumps(result.to_stored(), indent=2))
    return result


def write_report(plan: RunPlan, result: RunResult, directory: RunDirectory) -> None:
    name, config = directory.path.resolve().name, yaml.safe_load(directory.config_file.read_bytes())
    events_file, validation = directory.events_file, plan.data.validation
    page = render_run_report(
        name, result.to_stored(), config, events_file, validation, plan.model.pixel_range
    )
    write_text_atomically(directory.report_file, page)


def _write_run_card(plan: RunPlan, result: RunResult, directory: RunDirectory) -> None:
    config, index = plan.config, plan.data.train_index
    sections = config.rates, config.freeze, config.optimizer, config.loss, config.schedule
    settings = {"batch_size": plan.shape.global_size, "precision": config.compute.precision}
    settings |= to_plain_values(*sections) | {"augment": config.data.augment}
    settings |= {"prompt": list(index.prompts)}
    texts = format_count(len(index.texts), "class" if index.is_labelled else "distinct caption")
    write_model_card(
        directory.model_card_file,
        model_config=config.model,
        data_description=f"{format_count(len(index.images), 'image')}, {texts}",
        weights_description=f"{describe_weights(result)}; run status: {result.status}",
        scores={
            "validation": (result.before, result.after),
            "retained": (result.retained_before, result.retained_after),
        },
        test_scores=result.test,
        notes=describe_overlap(result),
        settings={key: value for key, value in settings.items() if value not in (None, [])},
    )
