# A GRU reads the digits row by row, in five folds: tui-trainer configs/kfold_rnn.yaml
folds: 5

data:
  train: {_target_: Digits, split: train}
  test: {_target_: Digits, split: test}
  batch_size: 32

model: {_target_: kfold_rnn.py:RowReader, classes: {_ref_: data.train.num_classes}}
loss: {_target_: SequenceLoss, loss: {_target_: CrossEntropyLoss}, time_dim: 1}
metrics: [accuracy, {_target_: top_k, k: 3}]      # of the guess after the last row
monitor: val/accuracy

optimizer: {_target_: AdamW, lr: 0.01}
scheduler: CosineAnnealingLR
train: {epochs: 30, clip_norm: 5}
stop: {patience: 6, min_epochs: 15}
