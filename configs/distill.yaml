# A small student learns the digits from a frozen teacher: tui-trainer configs/distill.yaml
data:
  train: {_target_: Digits, split: train}
  val: 0.15
  test: {_target_: Digits, split: test}
  batch_size: 16

model: {_target_: distill.py:Student, classes: {_ref_: data.train.num_classes}}

loss:
  _target_: Distillation
  teacher:
    _target_: Pretrained
    path: distill_teacher.safetensors       # or a run's folder, which needs no `model`
    model: {_target_: distill.py:teacher, classes: {_ref_: data.train.num_classes}}
  blend: 0.7                                # the teacher's share of the loss
  temperature: 4
metrics: [accuracy]

optimizer: {_target_: AdamW, lr: 5e-3}
groups:
  first: {match: first.*, frozen_until_epoch: 6, lr_scale: 0.5}
scheduler: {_target_: ReduceLROnPlateau, factor: 0.5, patience: 15, min_lr: 5e-5}

train:
  steps_per_epoch: 40                       # about half a pass, so the plateau is noticed sooner
  epochs: 500
stop: {min_lr: 5e-5}
checkpoint: {every_epochs: 10}
