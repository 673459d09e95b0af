# Fine-tunes a Hugging Face language model on a text file of yours. It needs `pip install transformers`:
#   tui-trainer configs/finetune_lm.yaml vars.text=my_notes.txt

vars:
  text: ???                           # a UTF-8 file; its last tenth is held out for validation
  pretrained: distilbert/distilgpt2   # a name on the Hugging Face Hub, or a folder
  tokenizer:
    _target_: transformers.AutoTokenizer.from_pretrained
    _args_: ["${vars.pretrained}"]
  corpus:
    _target_: language_model.py:Corpus
    path: ${vars.text}
    tokenizer: {_ref_: vars.tokenizer}
    block_size: 128                   # tokens in a sample
    val_share: 0.1

data:
  train: {_ref_: vars.corpus.train}
  val: {_ref_: vars.corpus.val}
  batch_size: 4

# It takes **batch and returns its loss, so there is no `loss` and no `step`.
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  _args_: ["${vars.pretrained}"]
  use_cache: false

metrics: [perplexity]
optimizer: {_target_: AdamW, lr: 5e-5, weight_decay: 0.01}
scheduler: CosineAnnealingLR
train: {epochs: 3, warmup_steps: 5, clip_norm: 1.0, scheduler_interval: step}
evaluation: {at_start: true}          # the pretrained model's perplexity, to compare with
final_weights: best
checkpoint: {keep: 1}                 # each is about 1 GB
