# What users may have written down. Names are added here once they are released, and never taken away.
targets:
  Digits: [split]
  MNIST: [split, root, mirror]
  FashionMNIST: [split, root, mirror]
  MLP: [inputs, outputs, hidden, dropout]
  ConvNet: [input_shape, outputs, channels, hidden, dropout, batch_norm]
  accuracy: [class_dim, ignore_index, threshold, name]
  top_k: [k, class_dim, ignore_index, name]
  pixel_accuracy: [class_dim, ignore_index, threshold, name]
  binary_accuracy: [threshold, ignore_index, name]
  precision: [average, per_class, class_dim, ignore_index, threshold, name]
  recall: [average, per_class, class_dim, ignore_index, threshold, name]
  f1: [average, per_class, class_dim, ignore_index, threshold, name]
  confusion_matrix: [class_dim, ignore_index, threshold, name]
  mse: [name]
  mae: [name]
  psnr: [data_range, name]
  perplexity: [name]
  loss_stats: [name]
  WeightedLoss: [terms, weights]
  Ramp: [initial, final, steps, after, shape]
  AuxiliaryLoss: [loss, weight]
  SequenceLoss: [loss, time_dim, same_target]
  Distillation: [teacher, loss, blend, temperature, class_dim, soft_loss, device]
  Balanced: [labels, key, samples]
  Weighted: [weights, samples, replacement]
  SubsetSampler: [indices, samples, share, seed, shuffle]
  WithReplacement: [samples]
  RateTable: [optimizer, rates]
  EMA: [decay, warmup, final]
  WeightNoise: [std, match, types, ndim]
  GradientNoise: [std, decay, match, types, ndim]
  Probe: [layer, outputs, head, target, loss, lr, retrain_on, retrain_epochs]
  Curriculum: [attribute, initial, final, every_steps, increment, also]
  Periodic: [function, every_steps, every_epochs, evaluation_batches]
  Saved: [objects]
  Initialise: [rules]
  WarmStart: [path, strict, weights, strip_prefix, add_prefix]
  Pretrained: [path, model, weights]
commands:
  train: [--ascii, --detach, --fresh, --headless, --resume, --run-dir]
  demo: [--ascii, --detach, --fresh, --headless, --resume, --run-dir]
  attach: [--ascii, --read-only]
  ctl: []
  status: [--json]
  ls: [--json]
  export: [--weights]
  eval: [--json, --set, --weights]
  check: [--batch, --sample-rate, --samples, --steps]
  find-lr: [--ascii, --max, --min, --steps]
  init: []
  schema: []
  completion: []
  sync: []
  replay: [--headless, --run-dir]
keys: [name, tags, vars, seed, device, devices, precision, deterministic, compile, data, data.train, data.val,
  data.test, data.batch_size, data.shuffle, data.drop_last, data.workers, data.collate, data.sampler, data.batch_sampler,
  data.on_device, model, model_input, loss, step, metrics, optimizer, groups, scheduler, monitor, monitor.name,
  monitor.mode, final_weights, train, train.epochs, train.steps, train.steps_per_epoch, train.accumulate,
  train.clip_norm, train.clip_value, train.warmup_steps, train.scheduler_interval, evaluation, evaluation.every_epochs,
  evaluation.every_steps, evaluation.at_start, evaluation.batch_size, evaluation.max_batches, evaluation.quick_every_steps,
  stop, stop.patience, stop.min_epochs, stop.min_lr, stop.target, stop.wait_for, quit_after_minutes, checkpoint,
  checkpoint.every_steps, checkpoint.every_epochs, checkpoint.every_minutes, checkpoint.keep, checkpoint.keep_every_epochs,
  checkpoint.keep_every_hours, nan, nan.max_in_a_row, nan.rollbacks, nan.rollback_lr_factor, nan.max_grad_norm,
  nan.spike_factor, nan.rollback_on_spike, nan.diagnose, nan.keep_batches, nan.detect_anomaly, folds, folds.k,
  folds.only, folds.current, distributed, distributed.sync_batchnorm, distributed.find_unused_parameters,
  distributed.timeout_minutes, speed, speed.channels_last, speed.tf32, speed.cuda_wait, speed.fused, speed.threads,
  log, log.tensorboard, log.tensorboard.histograms_every_steps, log.mlflow, log.mlflow.uri, log.mlflow.experiment,
  log.sinks, log.layers, log.system, callbacks, data.val.dataset, data.val.batch_size, data.val.collate, data.val.sampler,
  data.val.max_batches, groups.NAME.match, groups.NAME.types, groups.NAME.ndim, groups.NAME.lr, groups.NAME.lr_scale,
  groups.NAME.weight_decay, groups.NAME.optimizer, groups.NAME.frozen_until_epoch]
python:
  fit: [config, overrides, headless, run_dir, resume, fresh]
  BatchResult: [count, loss, output, samples, scalars, target]
  Callback: [after_batch, around_step, before_update, epoch_end, epoch_start, finish, models, setup, start,
    step_end]
  Context: [batch_index, device, epoch, loss, module, run_dir, split, step, training]
  FitResult: [epoch, metrics, reason, run_dir, state, step]
  Refusal: []
  Run: [batches, callback_name, data_changed, dataset, device, epoch, evaluate, example_batch, fresh, gather,
    log, log_image, log_text, model, optimizer, rank, ranks, run_dir, send, step, warn]
  TrainingFailed: []
