"""What to do about each of open_clip's flags that clipld rejects. docs/open_clip.md lists them."""

from fnmatch import fnmatchcase

# The keys are flags or glob patterns, separated by spaces.
REMEDIES = {
    "--audio-* --pretrained-audio": "Train audio models with open_clip.",
    "--naflex-* --use-naflex --force-naflex-*": (
        "Choose a model with a fixed input size, which --force-image-size changes."
    ),
    "--coca-* --caption-* --fused-caption-loss": (
        "Drop it: only the contrastive loss is trained. Train a caption decoder with open_clip."
    ),
    "--distill-model --distill-pretrained": (
        "Drop it to fine-tune without a teacher, or distill with open_clip."
    ),
    "--length-bucketing --bucket-* --text-pad-multiple --text-attention-mask "
    "--no-text-attention-mask": "Drop it: captions are packed or masked automatically.",
    "--json-text-key-probs": (
        "Drop it, and put the captions in one JSON list, from which one is drawn uniformly."
    ),
    "--max-image-pixels": "Drop it: large images are reduced, up to 160 million pixels.",
    "--imagenet-v2": "After training, run clipld evaluate with that directory as --val-data.",
    "--skip-scheduler": "Use --lr-scheduler const --warmup 0.",
    "--epochs-cooldown --lr-cooldown-end --lr-cooldown-power": (
        "Use --lr-scheduler trapezoid, which ends with a linear cooldown."
    ),
    "--opt-fallback-list": "Drop it: the optimizer's own rule selects its fallback parameters.",
    "--text-pooler-own-group": "Drop it: the pooler is part of the head, which --head-lr sets.",
    "--no-lock-text-freeze-layer-norm": (
        "Drop it: a locked layer is frozen whole. --lock-text-unlocked-layers trains the top ones."
    ),
    "--force-custom-text": "Drop it: the model keeps the class of its config.",
    "--use-bn-sync": "Drop it: BatchNorm statistics are frozen, unless --update-bn-stats is given.",
    "--use-bnb-linear": "To save memory, use --lora-rank or --grad-checkpointing.",
    "--torchcompile-* --no-torchcompile-dynamic": (
        "Use --torchcompile alone, which compiles each block."
    ),
    "--fsdp-*": "Use --fsdp alone. To save more memory, add --grad-checkpointing.",
    "--dist-url --dist-backend --ddp-static-graph --no-set-device-rank": (
        "Drop it, and start the run with torchrun, which configures the ranks."
    ),
    "--siglip-chunk-size --loss-dist-impl": (
        "Drop it: the loss is the same. To save memory, lower --batch-size and raise --accum-freq."
    ),
    "--val-retrieval-*": "Drop it: retrieval is scored exactly, in blocks.",
    "--no-persistent-workers": "Drop it: workers are threads, whose number --workers sets.",
    "--log-metric-every-n-steps": "Use --log-every-n-steps.",
    "--log-local --debug --train-loss-ema-samples": (
        "Drop it: the run's events.jsonl records every step."
    ),
    "--copy-codebase": "Drop it: --config with the run's config.yaml repeats the run.",
    "--remote-sync --remote-sync-*": (
        "Copy the run's directory with a tool such as rclone, or mount the storage as --logs."
    ),
}


def find_remedy(flag: str) -> str | None:
    for patterns, remedy in REMEDIES.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
            return remedy
    return None
