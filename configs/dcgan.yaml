# A DCGAN that learns to draw clothes: tui-trainer configs/dcgan.yaml
# In the dashboard, 4 and v show its pictures, and the arrow keys go through them.
data:
  train: {_target_: FashionMNIST, split: train}
  batch_size: 64

model: gan.py:Pair
turns:
  d: {match: d.*, step: gan.py:d_step}
  g: {match: g.*, step: gan.py:g_step}
optimizer: {_target_: Adam, lr: 2e-4, betas: [0.5, 0.999]}     # each turn gets one of its own

train: {epochs: 6}
checkpoint: {every_steps: 250, keep: null}                     # one for each picture, to go back to

callbacks:
  ema: {_target_: EMA, match: g.*, decay: 0.99}
  samples: {_target_: NoiseSamples, generator: g, shape: 64, weights: ema, every_steps: 250}
