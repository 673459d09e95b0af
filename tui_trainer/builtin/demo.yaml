# What `tui-trainer demo` trains: a small convolutional network on 8x8 pictures of handwritten digits.
name: demo
data:
  train: {_target_: Digits, split: train}
  val: 0.15
  test: {_target_: Digits, split: test}
  batch_size: 32
model:
  _target_: ConvNet
  input_shape: [1, 8, 8]
  outputs: {_ref_: data.train.num_classes}
  channels: [64, 128]
  hidden: 128
  dropout: 0.4
loss: {_target_: CrossEntropyLoss, label_smoothing: 0.05}
metrics: [accuracy, confusion_matrix]
optimizer: {_target_: AdamW, lr: 1e-4, weight_decay: 0.05}
scheduler: CosineAnnealingLR
train: {epochs: 150, warmup_steps: 600}
speed: {threads: 1}   # the pictures are tiny, and the dashboard gets a core to itself
checkpoint: {every_epochs: 5, keep: 5}
