# A small GPT on the characters of a text, trained as nanoGPT is: tui-trainer configs/gpt.yaml vars.text=input.txt

vars:
  text: null                          # a UTF-8 file; null is Python's own language reference
  block_size: 64
  characters: {_target_: gpt.py:Characters, path: "${vars.text}", block_size: "${vars.block_size}"}

data:
  train: {_ref_: vars.characters.train}
  val: {_ref_: vars.characters.val}
  batch_size: 12

model:
  _target_: gpt.py:GPT
  vocab_size: {_ref_: vars.characters.vocab_size}
  block_size: ${vars.block_size}
  layers: 4
  heads: 4
  width: 128
  dropout: 0.1
step: gpt.py:step
metrics: [perplexity]

optimizer:
  _target_: {_ref_: model.configure_optimizers}
  lr: 1e-3
  weight_decay: 0.1
  betas: [0.9, 0.99]
scheduler: {_target_: CosineAnnealingLR, eta_min: 1e-4}
train: {steps: 2000, warmup_steps: 100, schedule_after_warmup: true, clip_norm: 1.0}

evaluation: {every_steps: 250, batch_size: 64}
checkpoint: {every_steps: 250}
callbacks:
  samples:
    _target_: Generate
    tokenizer: {_ref_: vars.characters}
    prompts: ["The ", "A function "]
    every_steps: 250
    max_new_tokens: 200
    temperature: 0.8
