# LoRA on a language model, in bf16. It needs `pip install transformers peft`:
#   tui-trainer configs/lora.yaml vars.text=my_notes.txt
#   tui-trainer export runs/lora my_adapter --pretrained

vars:
  text: null                          # a UTF-8 file; null is Python's own language reference
  pretrained: distilbert/distilgpt2
  tokenizer: {_target_: transformers.AutoTokenizer.from_pretrained, _args_: ["${vars.pretrained}"]}
  corpus:
    _target_: language_model.py:Corpus
    path: ${vars.text}
    tokenizer: {_ref_: vars.tokenizer}
    block_size: 64

data:
  train: {_ref_: vars.corpus.train}
  val: {_ref_: vars.corpus.val}
  batch_size: 4

model:
  _target_: peft.get_peft_model       # it freezes the model, and keeps the adapters in fp32
  model:
    _target_: transformers.AutoModelForCausalLM.from_pretrained
    _args_: ["${vars.pretrained}"]
    dtype: {_value_: torch.bfloat16}
  peft_config:
    _target_: peft.LoraConfig
    task_type: CAUSAL_LM
    target_modules: [c_attn]
    fan_in_fan_out: true              # GPT-2 stores its matrices transposed
    r: 8
    lora_alpha: 16
    lora_dropout: 0.05
precision: bf16
metrics: [perplexity]

optimizer: {_target_: AdamW, lr: 1e-3, weight_decay: 0.0}
scheduler: CosineAnnealingLR
train: {steps: 200, warmup_steps: 10, schedule_after_warmup: true, clip_norm: 1.0}

evaluation: {at_start: true, every_steps: 50, max_batches: 16}
checkpoint: {every_steps: 50, trainable_only: true}     # the adapter alone
callbacks:
  samples:
    _target_: Generate
    tokenizer: {_ref_: vars.tokenizer}
    prompts: ["A class definition", "When an exception is raised,"]
    every_steps: 50
    max_new_tokens: 30
    do_sample: true
