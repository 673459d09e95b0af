# T5 learns to rewrite dates, and shows its answers as it goes. It needs `pip install transformers`:
#   tui-trainer configs/t5.yaml

vars:
  pretrained: google-t5/t5-small
  tokenizer: {_target_: transformers.AutoTokenizer.from_pretrained, _args_: ["${vars.pretrained}"]}

data:
  train: {_target_: t5.py:dates, tokenizer: {_ref_: vars.tokenizer}, count: 4000, seed: 0}
  val: 0.02
  split_seed: 0                       # runs with other seeds hold out the same dates
  batch_size: 16
  collate: {_target_: transformers.DataCollatorForSeq2Seq, tokenizer: {_ref_: vars.tokenizer}}

model: {_target_: transformers.AutoModelForSeq2SeqLM.from_pretrained, _args_: ["${vars.pretrained}"]}
metrics: [accuracy]                   # of single tokens, given the right ones before them

optimizer: {_target_: AdamW, lr: 5e-4, weight_decay: 0.01}
scheduler:
  _target_: transformers.get_linear_schedule_with_warmup
  num_warmup_steps: 10
  num_training_steps: {_ref_: run.total_steps}
train: {steps: 200, clip_norm: 1.0, scheduler_interval: step}

evaluation: {at_start: true, every_steps: 50}
checkpoint: {keep: 1}                 # each is about 700 MB
callbacks:
  samples:
    _target_: Generate
    tokenizer: {_ref_: vars.tokenizer}
    prompts: ["ISO date: March 07, 1987", "ISO date: 24.12.2031", "ISO date: Friday, 13 Oct 1972"]
    every_steps: 25
    max_new_tokens: 12
