# Fashion-MNIST with a small convolutional network: tui-trainer configs/fashion_mnist.yaml
data:
  train: {_target_: FashionMNIST, split: train}
  val: 0.05                                       # a share of train
  test: {_target_: FashionMNIST, split: test}     # scored once, at the end
  batch_size: 96
  drop_last: true                                 # BatchNorm1d cannot train on a last batch of one

model: {_target_: fashion_net.py:FashionNet, classes: {_ref_: data.train.num_classes}}
loss: {_target_: CrossEntropyLoss, label_smoothing: 0.1}
metrics: [accuracy]
monitor: val/accuracy

optimizer: {_target_: AdamW, weight_decay: 0.1}
scheduler: {_target_: OneCycleLR, max_lr: 4e-3, pct_start: 0.2, anneal_strategy: linear}

train:
  epochs: 6
