"""Runs a sweep: ordinary runs in trials/ that differ in their learning rates and layer decays."""

import gc
import json
import math
import shlex
import shutil
from dataclasses import dataclass, field, replace
from functools import partial

from clipld.config.parsing import format_flag_name, get_sections, to_plain_values
from clipld.config.provenance import apply_derived_values, apply_tuned_values
from clipld.config.schema import SweepConfig, TrainConfig
from clipld.config.sources import SOURCE_OPTIONS
from clipld.data.image_cache import ImageCache
from clipld.errors import InputError, TrainingError
from clipld.evaluation.metrics import Metrics
from clipld.redaction import is_redacted
from clipld.reporting.console import print_message
from clipld.reporting.html import render_sweep_report
from clipld.reporting.summary import describe_overlap
from clipld.run.builder import TrainerBuilder
from clipld.run.directory import RunDirectory, format_reusable_config, open_run_directory
from clipld.run.plan import RunPlan, plan_run
from clipld.run.resume import resolve_resume
from clipld.run.runner import OOM_REMEDY, RunPruned, execute_run, print_plan, read_result
from clipld.runtime.atomic_write import write_text_atomically
from clipld.runtime.device import Hardware, select_hardware, translate_oom_errors
from clipld.runtime.distributed import Ranks, get_world_size
from clipld.runtime.file_system import is_present
from clipld.towers.layout import find_layout
from clipld.training.events import Event, RollbackEvent, ValidationEvent
from clipld.training.selection import MIN_IMAGES_TO_RANK, can_rank_models
from clipld.training.trainer import Trainer
from clipld.tuning.search import HyperparameterSearch, Trial

MIN_VALIDATIONS_PER_TRIAL = 3


class _TrialDiverged(Exception):
    """Ends a trial in place of a rollback, which would change the learning rates under test."""


def run_sweep(sweep_config: SweepConfig) -> None:
    if get_world_size() > 1:
        raise InputError(f"A sweep runs on 1 device, not {get_world_size()}. Use --accum-freq.")
    with translate_oom_errors(OOM_REMEDY):
        plan = _plan_sweep(sweep_config)
        print_plan(TrainerBuilder(plan))
        config, identity, hardware = plan.config, plan.identity, plan.hardware
        if config.output.dry_run:
            return
        search = HyperparameterSearch(_get_initial_params(plan), [], config.schedule.seed)
        max_steps, budget = plan.schedule.max_steps, sweep_config.search.budget
        preprocess = plan.model.preprocess
        del plan  # each trial loads its own model
        with open_run_directory(
            config.output, bool(config.checkpoint.resume), Ranks()
        ) as directory:
            sweep = _Sweep(
                directory, config, hardware, search, max_steps, budget, identity, preprocess
            )
            sweep.restore_trials(keep_budget="budget" not in sweep_config.provenance.given)
            directory.write_inputs(config, identity, None)
            try:
                sweep.run_trials()
            finally:
                stored = json.loads(directory.sweep_file.read_bytes())
                page = render_sweep_report(directory.path.resolve().name, stored)
                write_text_atomically(directory.report_file, page)
    if not (best := search.best_trial):
        raise TrainingError(f"Every trial diverged; see {directory.report_file}. Lower --lr.")
    for note in sweep.describe_best_trial():
        print_message(note)
    print_message(
        f"Trial {best.number} is the best, with a score of {best.score:.2f}. Its model is in "
        f"{directory.model}, next to report.html. To train with its settings:\n\n"
        f"    clipld train --config {shlex.quote(str(directory.best_config_file))}"
        + _format_redacted_flags(config)
    )


def _format_redacted_flags(config: TrainConfig) -> str:
    """Return the flags, with placeholders, for the sources that best.yaml does not hold."""
    values = to_plain_values(*vars(config).values())
    names = [name for name in SOURCE_OPTIONS if is_redacted(values[name] or "")]
    return "".join(f" {format_flag_name(name)} {name.upper()}" for name in names)


def _plan_sweep(sweep_config: SweepConfig) -> RunPlan:
    config = TrainConfig(
        **{name: getattr(sweep_config, name) for name in get_sections(TrainConfig)}
    )
    if config.output.name and not config.checkpoint.resume:  # a named sweep always resumes
        config = replace(config, checkpoint=replace(config.checkpoint, resume="latest"))
    config = resolve_resume(config)
    hardware = select_hardware(
        config.compute.device, config.compute.precision, config.compute.workers
    )
    plan = plan_run(config, hardware, Ranks(), is_sweep=True)
    if not can_rank_models(validation := plan.data.validation):
        count = len(validation.images) if validation else 0
        raise InputError(
            f"A sweep needs {MIN_IMAGES_TO_RANK} validation images to rank its trials, and has "
            f"{count}. Give --val-data, or raise --val-fraction."
        )
    is_explicit = config.schedule.eval_every_n_steps or config.schedule.val_frequency
    if plan.schedule.eval_interval < plan.schedule.max_steps or is_explicit:
        return plan
    interval = math.ceil(plan.schedule.max_steps / MIN_VALIDATIONS_PER_TRIAL)  # to allow pruning
    return replace(plan, config=apply_derived_values(plan.config, {"eval_every_n_steps": interval}))


def _get_initial_params(plan: RunPlan) -> dict[str, float]:
    """Omit the learning rate of a frozen tower, and the layer decay of an unsupported one."""
    rates, params, layout = vars(plan.config.rates), {}, find_layout(plan.model.clip)  # with LoRA
    for tower in (layout.visual, layout.text):
        parameters = (p for layer in tower.layers for p in layer.parameters.values())
        lr = rates["lr"] if rates[f"{tower.name}_lr"] is None else rates[f"{tower.name}_lr"]
        if lr and any(p.requires_grad for p in parameters):
            params[f"{tower.name}_lr"] = lr
            if not tower.unsupported_reason:
                params[f"{tower.name}_layer_decay"] = rates[f"{tower.name}_layer_decay"]
    if not params:
        raise InputError("Both towers are locked, or --visual-lr and --text-lr are 0. Train one.")
    return params


@dataclass
class _Sweep:
    directory: RunDirectory
    config: TrainConfig
    hardware: Hardware
    search: HyperparameterSearch
    max_steps: int
    budget: float
    identity: dict  # its trials use its split
    preprocess: dict  # and its preprocessing, which a resumed sweep has from its model/
    initial_score: float | None = None  # exact, unlike `initial_metrics`
    initial_metrics: Metrics | None = None  # computed once, for all trials
    image_caches: dict[str, ImageCache] = field(default_factory=dict)

    @property
    def spent_budget(self) -> float:
        """In full runs. Each trial has a minimum cost, which stands for its start-up."""
        min_steps = self.max_steps / MIN_VALIDATIONS_PER_TRIAL
        return sum(max(trial.steps, min_steps) for trial in self.search.trials) / self.max_steps

    def run_trials(self) -> None:
        trials = self.search.trials
        if trials and trials[-1].status == "running":
            self._run_trial(trials[-1])
        while self.spent_budget + 1 <= self.budget + 1e-9:
            trials.append(self.search.propose_trial())
            self._run_trial(trials[-1])
        self._promote_best_model()

    def _run_trial(self, trial: Trial) -> None:
        flags = ", ".join(
            f"{format_flag_name(key)} {value:g}" for key, value in trial.params.items()
        )
        print_message(f"Trial {trial.number}: {flags}")
        output = replace(self.config.output, logs=self.directory.trials, name=str(trial.number))
        checkpoint = replace(self.config.checkpoint, resume="latest")
        config = replace(self._get_trial_config(trial), output=output, checkpoint=checkpoint)
        gc.collect()  # frees the previous trial's model
        plan = plan_run(config, self.hardware, Ranks(), sweep_identity=self.identity)
        plan.model.preprocess.update(self.preprocess)
        builder = TrainerBuilder(plan, self.image_caches)
        try:
            result = execute_run(builder, [partial(_TrialMonitor, self, trial)])
            assert result.before and result.after
            self.initial_score = result.before["score"]
            trial.status, trial.score = "completed", result.after["score"]
            print_message(f"Trial {trial.number} completed with a score of {trial.score:.2f}.\n")
        except (RunPruned, _TrialDiverged) as stop:
            trial.status = "pruned" if isinstance(stop, RunPruned) else "diverged"
            print_message(f"Trial {trial.number} {trial.status} at step {trial.steps}: {stop}.\n")
        self.save_trials()
        self._promote_best_model()

    def _get_trial_config(self, trial: Trial) -> TrainConfig:
        return apply_tuned_values(self.config, trial.params)

    def _promote_best_model(self) -> None:
        """Move the best model to model/, and delete the trials' weights. This is idempotent."""
        directory, best = self.directory, self.search.best_trial
        # A model is promoted only once, since the user may then edit it or best.yaml.
        if best and is_present(model := RunDirectory(directory.trials / str(best.number)).model):
            text = format_reusable_config(self._get_trial_config(best))
            write_text_atomically(directory.best_config_file, text)
            shutil.rmtree(directory.model, ignore_errors=True)
            model.rename(directory.model)
        for run in map(RunDirectory, directory.trials.glob("*")):
            for path in (run.model, run.last_model, run.uninterpolated_model, run.checkpoints):
                shutil.rmtree(path, ignore_errors=True)

    def restore_trials(self, keep_budget: bool) -> None:
        if is_present(self.directory.sweep_file):
            stored = json.loads(self.directory.sweep_file.read_bytes())
            self.initial_metrics, self.initial_score = stored["before_metrics"], stored["before"]
            self.budget = stored["budget_runs"] if keep_budget else self.budget
            self.search.trials += map(Trial.from_stored, stored["trials"])
        self.save_trials()

    def describe_best_trial(self) -> list[str]:
        """Return what its score does not show: overlap, the test score, and no improvement."""
        best = self.search.best_trial
        directory = RunDirectory(self.directory.trials / str(best and best.number))
        if not is_present(directory.summary_file):
            return []
        notes = describe_overlap(result := read_result(directory))
        if result.test:
            notes.append(f"The best trial's score on the test rows is {result.test['score']:.2f}.")
        if result.selected_step == 0:
            notes.append("No trial improved on the initial model, so model/ holds its weights.")
        return notes

    def save_trials(self) -> None:
        best = self.search.best_trial
        content = {
            "steps": self.max_steps,
            "budget_runs": self.budget,
            "spent_runs": self.spent_budget,
            "before": self.initial_score
            or (self.initial_metrics and self.initial_metrics["score"]),
            "before_metrics": self.initial_metrics,
            "best": best and best.number,
            "notes": self.describe_best_trial(),
            "trials": [trial.to_stored() for trial in self.search.trials],
        }
        write_text_atomically(self.directory.sweep_file, json.dumps(content, indent=2))


class _TrialMonitor:
    """The callback that records a trial's scores, and stops it if it is pruned or diverges."""

    def __init__(self, sweep: _Sweep, trial: Trial, trainer: Trainer):
        self.sweep, self.trial = sweep, trial
        self.state, self.selector = trainer.state, trainer.selector
        self.selector.initial_metrics = self.selector.initial_metrics or sweep.initial_metrics
        trial.scores = [(step, score) for step, score in trial.scores if step <= self.state.step]

    def handle_event(self, event: Event) -> None:
        sweep, trial = self.sweep, self.trial
        trial.steps, sweep.initial_metrics = self.state.step, self.selector.initial_metrics
        if isinstance(event, RollbackEvent):
            raise _TrialDiverged(event.message)
        if isinstance(event, ValidationEvent) and event.step and event.weights == "raw":
            trial.scores.append((event.step, score := event.metrics["score"]))
            sweep.save_trials()
            median = sweep.search.get_pruning_threshold() if event.step < sweep.max_steps else None
            if median is not None:
                raise RunPruned(f"score {score:.2f} is below the median, {median:.2f}")
