# Serial recall of sequences that grow from 2 to 8 symbols: tui-trainer configs/curriculum.yaml
data:
  train: {_target_: curriculum.py:SerialRecall, samples: 6400}
  val: {_target_: curriculum.py:SerialRecall, samples: 512}

model: {_target_: curriculum.py:Recaller, symbols: {_ref_: data.train.symbols}}
loss: CrossEntropyLoss
metrics: [{_target_: accuracy, class_dim: 1}]

optimizer: {_target_: AdamW, lr: 5e-3}
train: {epochs: 100, clip_norm: 1}
stop: {target: 0.03, wait_for: curriculum}      # short sequences reach the target early, which must not count
nan: {spike_factor: null}                       # each new length makes the loss jump

callbacks:
  curriculum:
    _target_: Curriculum
    attribute: length
    initial: 2
    final: 8
    every_steps: 300
    also: {_ref_: data.val}
