# Train:  tui-trainer starter.yaml
# Try it without leaving a run behind:  tui-trainer check starter.yaml
# Change any key for one run:  tui-trainer starter.yaml optimizer.lr=3e-3

data:
  # `_target_` names a class or a function, and the keys beside it are its arguments.
  train: {_target_: starter.py:Spirals, points: 3000, classes: 3}
  val: 0.2            # a share of train, or a data set of its own
  batch_size: 64
  workers: 0          # loader processes

model:
  _target_: starter.py:Net
  hidden: 64
  classes: {_ref_: data.train.classes}    # read from the data set, once that is built

loss: CrossEntropyLoss                    # any class of torch.nn, or file.py:your_loss
metrics: [accuracy]
optimizer: {_target_: AdamW, lr: 1e-2}    # any class of torch.optim
scheduler: CosineAnnealingLR              # over the length of the run

train:
  epochs: 40

# Where loss(model(x), y) is not enough, write the step yourself:
# step: starter.py:step
