# A sine network fits a sheet of digits: tui-trainer configs/image_fit.yaml
# Or a picture of your own, which needs Pillow: tui-trainer configs/image_fit.yaml vars.picture.file=cat.jpg
vars:
  picture: {_target_: image_fit.py:load_picture, digits: {_target_: Digits}, file: null}

data:
  train: {_target_: image_fit.py:Tiles, picture: {_ref_: vars.picture}}     # shrinks as tiles are fitted
  val: {_target_: image_fit.py:Tiles, picture: {_ref_: vars.picture}}       # stays whole
  batch_size: 16

model: {_target_: image_fit.py:SineNet, channels: {_ref_: data.train.channels}}
loss:
  _target_: WeightedLoss
  terms:
    fit: {_target_: MSELoss}
    edges: {_target_: image_fit.py:edge_loss}
  weights:
    edges: {_target_: Ramp, final: 0.5, after: 200, steps: 1000}
metrics: [psnr]
monitor: val/psnr

optimizer: {_target_: Adam, lr: 3e-4}
scheduler: CosineAnnealingLR
train: {steps: 3000, steps_per_epoch: 100, warmup_steps: 50}

callbacks:
  prune:
    _target_: Periodic
    function: {_target_: image_fit.py:prune, psnr: 40, least: 16}
    every_steps: 20
  draw: {_target_: Periodic, function: image_fit.py:draw, every_epochs: 2}
