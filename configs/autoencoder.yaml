# A denoising autoencoder, and a probe that reads the digit from its code: tui-trainer configs/autoencoder.yaml
vars:
  held_out: {_target_: Digits, split: test}

data:
  train: {_target_: autoencoder.py:Denoising, images: {_target_: Digits, split: train}, noise: 0.15}
  val:
    clean: {_target_: autoencoder.py:Denoising, images: {_ref_: vars.held_out}, noise: 0}
    noisy: {_target_: autoencoder.py:Denoising, images: {_ref_: vars.held_out}, noise: 0.3}
  batch_size: 32

model: autoencoder.py:Autoencoder
loss: MSELoss
metrics: [psnr]
monitor: val/clean/loss

optimizer: {_target_: AdamW, lr: 3e-3}
train: {epochs: 120}
evaluation: {batch_size: 512}

callbacks:
  probe: {_target_: Probe, layer: encoder, target: 2, outputs: 10}
  ema: {_target_: EMA, decay: [0.99, 0.998]}
  noise: {_target_: WeightNoise, ndim: 2, std: {_target_: Ramp, final: 0.02, steps: 2000}}
