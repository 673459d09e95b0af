# A rate that is far too high. The warm-up hides it at first, and then the loss explodes:
#   tui-trainer configs/unstable.yaml                    ends as diverged, and says where the NaN arose
#   tui-trainer configs/unstable.yaml nan.rollbacks=3    goes back, lowers the rate and finishes
data:
  train: {_target_: Digits, split: train}
  val: 0.2
  batch_size: 64

model:
  _target_: Sequential
  _args_:
    - {_target_: Flatten}
    - {_target_: Linear, in_features: 64, out_features: 128}
    - {_target_: LeakyReLU, negative_slope: 0.3}    # plain ReLUs would die, and leave the loss finite
    - {_target_: Linear, in_features: 128, out_features: 128}
    - {_target_: LeakyReLU, negative_slope: 0.3}
    - {_target_: Linear, in_features: 128, out_features: 10}
loss: CrossEntropyLoss
metrics: [accuracy]

optimizer: {_target_: SGD, lr: 1, momentum: 0.9}
scheduler: CosineAnnealingLR
train: {epochs: 40, warmup_steps: 100}
