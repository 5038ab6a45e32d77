# model
model: local-dir:model
pretrained: ''
pretrained_image: false
from_scratch: false
force_quick_gelu: false
cache_dir: null
# training data
train_data: data
val_fraction: 0.1
augment: true
# reading data
val_data: null
prompt:
- a photo of a {}.
dataset_type: auto
csv_separator: null
csv_img_key: null
csv_caption_key: null
csv_label_key: null
max_skipped_fraction: 0.05
# learning rates and decay
lr: 3.0e-05
visual_lr: null
text_lr: null
visual_layer_decay: 0.8
text_layer_decay: 0.8
wd: 0.1
visual_wd: null
text_wd: null
wd_exclude: []
strict: false
# freezing
lock_image: false
lock_image_unlocked_groups: 0
lock_text: false
lock_text_unlocked_layers: 0
update_bn_stats: false
# optimizer
opt: adamw
beta1: 0.9
beta2: 0.98
eps: 1.0e-06
momentum: null
grad_clip_norm: 1.0
# length and schedule
epochs: null
max_steps: 3
warmup: 0
lr_scheduler: cosine
unfreeze_steps: 0
eval_every_n_steps: 1
select: best
seed: 0
# hardware
batch_size: 4
device: cpu
precision: fp32
workers: 0
fast_path: true
# output
logs: logs
name: null
dry_run: false
