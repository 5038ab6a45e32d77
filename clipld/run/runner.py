"""Runs training from start to end: plan, build, resume, train and write the results."""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path

from clipld.config.parsing import to_plain_values
from clipld.config.schema import TrainConfig
from clipld.data.worker_pool import start_worker_pool
from clipld.errors import InputError, TrainingError
from clipld.optim.plan import read_plan
from clipld.reporting.console import ProgressDisplay, print_message
from clipld.reporting.event_log import EventLog
from clipld.reporting.summary import RunResult, describe_result
from clipld.reporting.trackers import TRACKER_FACTORIES
from clipld.run.builder import TrainerBuilder
from clipld.run.directory import RunDirectory, open_run_directory
from clipld.run.overview import describe_plan
from clipld.run.plan import plan_run
from clipld.run.results import write_results
from clipld.run.resume import resolve_resume
from clipld.runtime.device import select_hardware, translate_oom_errors
from clipld.runtime.distributed import init_distributed
from clipld.training import events
from clipld.training.interruption import INTERRUPTIONS
from clipld.training.model_store import ModelStore
from clipld.training.trainer import Trainer

OOM_REMEDY = "Try a lower --batch-size with a higher --accum-freq, --grad-checkpointing or --fsdp."


class RunPruned(Exception):
    """Raised by a callback to end a run early, with the status "pruned"."""


def run_training(config: TrainConfig) -> RunResult | None:
    compute = (config := resolve_resume(config)).compute
    hardware = select_hardware(compute.device, compute.precision, compute.workers)
    with (
        init_distributed(hardware.device, compute.dist_timeout) as ranks,
        translate_oom_errors(OOM_REMEDY),
    ):
        builder = TrainerBuilder(plan_run(config, hardware, ranks))
        ranks.run_on_main(print_plan, builder)
        return None if config.output.dry_run else execute_run(builder, on_end=_print_result)


def print_plan(builder: TrainerBuilder) -> None:
    overview = describe_plan(builder.plan, builder.model.encoder.fast_towers)
    print_message(read_plan(builder.optimizer), overview + "\n", separator="\n\n")


def execute_run(
    builder: TrainerBuilder,
    callback_factories: Sequence[Callable[[Trainer], events.Callback]] = (),
    on_end: Callable[[RunResult, ModelStore], None] = lambda result, store: None,
) -> RunResult:
    """Train in the run directory. Callbacks are built after any resume; rank 0 calls `on_end`."""
    plan, config, ranks = builder.plan, builder.plan.config, builder.plan.ranks

    def end_run(status: str, error: str | None = None) -> RunResult:
        result = write_results(plan, trainer, directory, status, error, keep_card=was_completed)
        if ranks.is_main:
            on_end(result, trainer.selector.store)
        return result

    with ExitStack() as stack:
        enter = stack.enter_context
        directory = enter(open_run_directory(config.output, bool(config.checkpoint.resume), ranks))
        held_out = None if config.source.val_data else plan.data.validation
        ranks.run_on_main(directory.write_inputs, config, plan.identity, held_out)
        pool = enter(start_worker_pool(plan.hardware, ranks, plan.data.skip_log))
        trainer = builder.build_trainer(directory, pool)
        enter(trainer.selector.store.store_initial_weights())
        was_completed = ranks.run_on_main(directory.is_completed)
        checkpoint = _restore_checkpoint(trainer, directory, was_completed)
        if was_completed and trainer.state.is_finished:  # the user may have edited its files
            ranks.run_on_main(print_message, f"{directory.path} is already completed.")
            ranks.run_on_main(on_end, result := read_result(directory), trainer.selector.store)
            return result
        display = ProgressDisplay(plan.schedule.max_steps, plan.shape.global_size, ranks.is_main)
        if ranks.is_main:
            builder.callbacks += [EventLog(directory.events_file), display]
            settings = to_plain_values(*vars(config).values())
            for name in config.output.tracker_names:
                tracker = TRACKER_FACTORIES[name](config.output, directory.config_file, settings)
                builder.callbacks.append(enter(tracker))
        _start_or_resume(builder, trainer, directory, checkpoint)
        builder.callbacks += [make_callback(trainer) for make_callback in callback_factories]

        # Also while the results are written: torchrun signals the other ranks when one exits.
        enter(trainer.signals.defer_signals())
        try:
            with display, plan.hardware.enable_optimizations():
                trainer.train_model()
        except BaseException as error:
            with suppress(OSError, TrainingError):  # a full disk must not mask the first error
                if isinstance(error, (*INTERRUPTIONS, RunPruned)):
                    end_run("pruned" if isinstance(error, RunPruned) else "interrupted")
                else:
                    end_run("failed", str(error))
            raise
        result = end_run("completed")
        trainer.signals.raise_if_signalled()  # a late Ctrl-C must still stop a sweep or the caller
        return result


def _restore_checkpoint(
    trainer: Trainer, directory: RunDirectory, was_completed: bool
) -> Path | None:
    checkpoint = trainer.checkpoints.restore_latest()
    best = trainer.selector.store.read_best_candidate() if checkpoint else None
    if (was_completed and not checkpoint) or (trainer.state.is_finished and not best):
        missing = directory.model if checkpoint else directory.checkpoints
        raise InputError(
            f"{directory.path} is a completed run without its {missing.name}/. "
            "It is never overwritten: to train again, choose another --name."
        )
    trainer.selector.best_candidate = best
    return checkpoint


def read_result(directory: RunDirectory) -> RunResult:
    stored = json.loads(directory.summary_file.read_bytes())
    stored |= {"folder": directory.path, "model_path": directory.model}
    return RunResult(**{field.name: stored.get(field.name) for field in fields(RunResult)})


def _start_or_resume(
    builder: TrainerBuilder, trainer: Trainer, directory: RunDirectory, checkpoint: Path | None
) -> None:
    plan, selector, emit = builder.plan, trainer.selector, builder.callbacks.handle_event
    plan.ranks.run_on_main(directory.summary_file.unlink, True)  # it describes an earlier stop
    if checkpoint:
        relative_path = checkpoint.relative_to(directory.path).as_posix()
        emit(events.ResumeEvent(trainer.state.step, relative_path))
        if not selector.best_candidate:  # model/ was moved or deleted
            selector.evaluate_candidate(trainer.state.step)
    else:
        emit(events.StartEvent([vars(layer) for layer in read_plan(builder.optimizer).layers]))
    if builder.oom_handler.initial_size < plan.shape.microbatch_size:
        emit(events.OutOfMemoryEvent(builder.oom_handler.initial_size))
    plan.data.skip_log.set_listener(lambda sample: emit(events.SkippedSampleEvent(*sample[:2])))


def _print_result(result: RunResult, store: ModelStore) -> None:
    if result.status == "completed":
        print_message("\n" + describe_result(result, store))
    elif result.selected_step is not None:
        best = f"{result.model_path} holds the best weights so far (step {result.selected_step})"
        print_message(f"Stopped at step {result.steps}. {best}.")
    if result.status == "interrupted":
        print_message(f"To continue, add: --resume {shlex.quote(str(result.folder))}")
