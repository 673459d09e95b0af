# A small Faster R-CNN finds and reads digits. It needs `pip install torchvision torchmetrics pycocotools`:
#   tui-trainer configs/detection.yaml

data:
  train: {_target_: detection.py:Scenes, digits: {_target_: Digits, split: train}, count: 1600}
  val: {_target_: detection.py:Scenes, digits: {_target_: Digits, split: test}, count: 100}
  batch_size: 8
  collate: detection.py:as_lists

model:
  _target_: torchvision.models.detection.FasterRCNN
  backbone:
    _target_: torchvision.models.detection.backbone_utils.BackboneWithFPN
    backbone:
      _target_: Sequential
      _args_:
        - {_target_: torchvision.ops.Conv2dNormActivation, _args_: [1, 16], stride: 2}
        - {_target_: torchvision.ops.Conv2dNormActivation, _args_: [16, 32], stride: 2}
        - {_target_: torchvision.ops.Conv2dNormActivation, _args_: [32, 32]}
    return_layers: {"2": "0"}
    in_channels_list: [32]
    out_channels: 32
  rpn_anchor_generator:
    _target_: torchvision.models.detection.anchor_utils.AnchorGenerator
    sizes: [[18], [28]]
    aspect_ratios: [[1.0], [1.0]]
  box_head:
    _target_: torchvision.models.detection.faster_rcnn.TwoMLPHead
    in_channels: 1568                 # 32 channels of 7 x 7
    representation_size: 128
  box_predictor:
    _target_: torchvision.models.detection.faster_rcnn.FastRCNNPredictor
    in_channels: 128
    num_classes: 11
  min_size: 64
  max_size: 96
  image_mean: [0.0]
  image_std: [1.0]
  rpn_post_nms_top_n_train: 64
  rpn_post_nms_top_n_test: 32
  box_batch_size_per_image: 32
step: detection.py:step

metrics:
  - _target_: torchmetrics.detection.MeanAveragePrecision
monitor: val/mean_average_precision/map

optimizer: {_target_: AdamW, lr: 2e-3}
scheduler: CosineAnnealingLR
train: {epochs: 4, warmup_steps: 20, schedule_after_warmup: true, scheduler_interval: step}
