# Fine-tunes a ResNet from timm with layer decay, mixup and timm's cosine schedule. It needs `pip install timm`:
#   tui-trainer configs/timm_finetune.yaml
# For pictures of your own, name torchvision.datasets.ImageFolder in place of Pictures, with `root` for `source`.

vars:
  classes: 10
  size: 64

data:
  train:
    _target_: timm_finetune.py:Pictures
    source: {_target_: FashionMNIST, split: train}
    transform:
      _target_: timm.data.create_transform
      input_size: ${vars.size}
      is_training: true
      scale: [0.7, 1.0]
  val:
    _target_: timm_finetune.py:Pictures
    source: {_target_: FashionMNIST, split: test}
    transform: {_target_: timm.data.create_transform, input_size: "${vars.size}", crop_pct: 1.0}
  batch_size: 32
  train_collate:
    _target_: torchvision.transforms.v2.Compose
    transforms:
      - {_value_: torch.utils.data.default_collate}
      - {_target_: torchvision.transforms.v2.MixUp, alpha: 0.2, num_classes: "${vars.classes}"}

model: {_target_: timm.create_model, model_name: resnet18.a1_in1k, pretrained: true, num_classes: "${vars.classes}"}
loss: {_target_: CrossEntropyLoss, label_smoothing: 0.1}
metrics: [accuracy]
monitor: val/accuracy

optimizer:
  _target_: timm.optim.create_optimizer_v2
  model_or_params: {_ref_: model}
  opt: adamw
  lr: 2e-3
  weight_decay: 0.05
  layer_decay: 0.8                    # it takes one of timm's schedulers to apply this
scheduler:
  _target_: timm.scheduler.CosineLRScheduler
  t_initial: {_ref_: run.total_steps}
  t_in_epochs: false
  warmup_t: 30
  warmup_lr_init: 1e-5
train: {steps: 600}

evaluation: {every_steps: 100, batch_size: 100, max_batches: 10}
