"""Builds the trainer from a plan. Each component receives only its own section of the config."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from clipld.data.image_cache import ImageCache
from clipld.data.sampler import ClassSampler
from clipld.data.tokenization import SynchronizedTokenizer, TokenCache
from clipld.data.worker_pool import WorkerPool
from clipld.losses.contrastive import build_contrastive_loss, compute_logit_scale_offset
from clipld.model.prepare import PreparedModel, distribute_model, prepare_model
from clipld.optim.schedule import Schedule
from clipld.run.directory import RunDirectory
from clipld.run.image_caches import ImageCacheBuilder
from clipld.run.loaders import build_loader
from clipld.run.optimizer import create_run_optimizer
from clipld.run.plan import RunPlan
from clipld.run.scoring import EvaluationBuilder
from clipld.stability.guard import Guard
from clipld.training.batch_norm import BatchNormState
from clipld.training.checkpoint import CheckpointManager
from clipld.training.events import CallbackList, PhaseEvent
from clipld.training.executors.cuda_graph import CudaGraphExecutor
from clipld.training.executors.eager import EagerExecutor
from clipld.training.executors.graph_guard import CudaGraphGuard, can_capture_update
from clipld.training.interruption import SignalHandler
from clipld.training.model_store import ModelStore
from clipld.training.recovery.divergence import DivergenceMonitor
from clipld.training.recovery.incident import IncidentStore
from clipld.training.recovery.loss_scaler import LossScaler
from clipld.training.recovery.non_finite import NonFiniteRecovery
from clipld.training.recovery.oom import OomHandler, probe_microbatch_size
from clipld.training.recovery.rollback import RollbackHandler
from clipld.training.selection import ModelSelector, compute_score_tolerance
from clipld.training.state import TrainState
from clipld.training.step import StepExecutor, TrainStep
from clipld.training.trainer import Trainer
from clipld.training.weight_average import WeightAverage
from clipld.training.weight_interpolation import WeightInterpolator


@dataclass
class TrainerBuilder:
    """The constructor prepares the model and the optimizer, which is all that a dry run needs."""

    plan: RunPlan
    shared_caches: dict[str, ImageCache] | None = None  # of a sweep

    def __post_init__(self) -> None:
        plan, config, ranks = self.plan, self.plan.config, self.plan.ranks
        self.callbacks, self.signals = CallbackList(), SignalHandler(ranks)
        tokens = TokenCache(plan.data.train_index, SynchronizedTokenizer(plan.model.tokenizer))
        self.class_sampler = ClassSampler(
            tokens, config.loss.max_classes, config.schedule.seed, ranks
        )
        self.model: PreparedModel = prepare_model(
            plan.model,
            plan.layout,
            plan.hardware,
            model_config=config.model,
            freeze=config.freeze,
            scale=config.scale,
            fp32=config.fp32,
            fast_path=config.compute.fast_path,
            backward_skip=plan.schedule.backward_skip,
        )
        size = plan.shape.microbatch_size
        if ranks.world_size > 1:
            classes = self.class_sampler.sample_classes(0)
            shard_count = ranks.world_size if config.scale.fsdp else 1
            size = probe_microbatch_size(
                plan.model, self.model.encoder, plan.hardware, plan.shape, classes, shard_count
            )
            size = min(ranks.all_gather_object(size))
            self.model = distribute_model(self.model, ranks.world_size, config.scale.fsdp)
        self.oom_handler = OomHandler(size, ranks, self.callbacks)
        self.optimizer = create_run_optimizer(plan.model.clip, config.rates, config.optimizer)

    def build_trainer(self, directory: RunDirectory, pool: WorkerPool) -> Trainer:
        plan, config, schedule = self.plan, self.plan.config, self.plan.schedule
        clip, ranks, data, state = plan.model.clip, plan.ranks, plan.data, TrainState()
        self.signals.on_signal = pool.stop_event.set
        paths = directory.model, directory.last_model, directory.uninterpolated_model
        offset = compute_logit_scale_offset(clip, config.loss.min_temperature)
        store = ModelStore(
            plan.model, ranks, *paths, directory.initial_weights_file, data.labels, offset
        )
        selects_best = config.schedule.select == "best"
        tolerance = compute_score_tolerance(data.validation) if selects_best else math.inf
        caches = ImageCacheBuilder(plan, self.callbacks, self.shared_caches)
        evaluations = EvaluationBuilder(
            plan, self.model.encoder, pool, caches, self.signals.raise_if_signalled, self._run_phase
        )
        validate = evaluations.build_for_selection("validation", data.validation)
        selector = ModelSelector(store, validate, tolerance, self.callbacks)
        validate_retained = evaluations.build_for_selection("retained", data.retained)
        interpolator = WeightInterpolator(config.retain, selector, validate_retained)
        monitor = DivergenceMonitor(plan.shape.global_size, schedule.max_steps, tolerance == 0)
        average = WeightAverage(clip, enabled=tolerance == 0 and not config.schedule.quick)
        step = self._build_train_step(directory)
        components = {
            "progress": state,
            "selection": selector,
            "average": average,
            "retained": interpolator,
            "health": monitor.state,
            "clipping": step.guard,
            "loss_scale": step.recovery.loss_scaler,
            "fp32": self.model.fp32,
            "memory": self.oom_handler,
            "skipped_samples": data.skip_log,
        }
        encoder = evaluations.build_encoder(data.train_index)
        encode = partial(
            self._run_phase, "encoding", partial(encoder.encode_images, data.train_index)
        )
        loader = build_loader(plan, pool, self.class_sampler, caches, encode)
        if plan.uses_text_cache:
            cache_texts = partial(encoder.cache_text_embeddings, data.train_index)
            loader = replace(
                loader, prepare_texts=cache(partial(self._run_phase, "encoding", cache_texts))
            )
        self.oom_handler.release_hooks.insert(0, loader.release_memory)
        timing = schedule.max_steps, schedule.warmup, schedule.lr_scheduler
        return Trainer(
            state=state,
            loader=loader,
            schedule=Schedule(self.optimizer, *timing, config.schedule.unfreeze_steps),
            train_step=step,
            monitor=monitor,
            average=average,
            selector=selector,
            interpolator=interpolator,
            final_scorer=evaluations.build_final_scorer(selector),
            eval_interval=schedule.eval_interval,
            is_model_finite=lambda: (
                not ranks.all_reduce_max(not self.model.encoder.has_finite_outputs())
            ),
            rollback_handler=RollbackHandler(state, selector, monitor, average, step.guard),
            checkpoints=CheckpointManager(
                directory.checkpoints, config.checkpoint, clip, self.optimizer, components, ranks
            ),
            signals=self.signals,
            callback=self.callbacks,
        )

    def _build_train_step(self, directory: RunDirectory) -> TrainStep:
        plan, config, model, ranks = self.plan, self.plan.config, self.model, self.plan.ranks
        batch_norm, precision = BatchNormState(model.encoder, ranks), plan.hardware.precision
        loss = build_contrastive_loss(model.encoder.clip, config.loss.min_temperature, ranks)
        eager = EagerExecutor(
            model.wrapped, loss, batch_norm, plan.hardware, ranks, config.schedule.seed
        )
        executor: StepExecutor = eager
        if plan.uses_cuda_graphs:
            executor = graph_executor = CudaGraphExecutor(eager)
            self.oom_handler.release_hooks.append(graph_executor.release_memory)
        recovery = NonFiniteRecovery(
            model,
            LossScaler(enabled=precision == "amp"),
            precision != "fp32",
            eager.find_non_finite_samples,
            IncidentStore(directory.incidents, model, plan.model.architecture, ranks),
            self.callbacks,
        )
        is_captured = plan.uses_cuda_graphs and can_capture_update(self.optimizer)
        guard_class = CudaGraphGuard if is_captured else Guard
        guard = guard_class(self.optimizer, config.optimizer.grad_clip_norm)
        logit_scale = model.encoder.clip.logit_scale
        return TrainStep(executor, guard, recovery, self.oom_handler, batch_norm, logit_scale)

    def _run_phase[Result](self, description: str, function: Callable[[int], Result]) -> Result:
        self.callbacks.handle_event(PhaseEvent(description))
        return self.oom_handler.run_with_retry(function)
