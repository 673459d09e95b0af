# The teacher of distill.yaml, whose weights are already beside it. To make them again:
#   tui-trainer configs/distill_teacher.yaml --run-dir runs/teacher
#   tui-trainer export runs/teacher configs/distill_teacher.safetensors
data:
  train: {_target_: Digits, split: train}
  val: 0.15                                 # the student's share, so the teacher never trains on it
  test: {_target_: Digits, split: test}
  batch_size: 32

model: {_target_: distill.py:teacher, classes: {_ref_: data.train.num_classes}}
loss: CrossEntropyLoss
metrics: [accuracy]

optimizer: {_target_: AdamW, lr: 3e-3, weight_decay: 0.05}
scheduler: CosineAnnealingLR
train: {epochs: 25}
