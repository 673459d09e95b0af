"""Each recipe as the script that its library's users write. Only the random draws are the trainer's."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from tui_trainer.builtin.data.digits import Digits
from tui_trainer.engine.compute.seeding import derive, seed_host

STEPS = 20


@dataclass
class Script:
    dataset: Any
    val: Any
    batch_size: int
    model: torch.nn.Module
    loss_of: Callable
    optimizer: torch.optim.Optimizer
    set_rate: Callable  # given the number of steps so far
    collate: Callable = default_collate
    clip: float | None = None
    mix: Callable = lambda batch: batch

    def run(self):
        """Each step's loss, and its groups' rates."""
        order = torch.randperm(len(self.dataset), generator=seeded("order", "data.train", 0)).tolist()
        self.model.train()
        for done in range(STEPS):
            self.set_rate(done)
            start = done * self.batch_size
            seed_host(derive(0, "fetch", "data.train", 0, start, 0))
            samples = [self.dataset[index] for index in order[start : start + self.batch_size]]
            batch = self.mix(self.collate(samples))
            seed_host(derive(0, "forward", done + 1, 0, 0))
            self.optimizer.zero_grad()
            loss = self.loss_of(batch)
            loss.backward()
            if self.clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.optimizer.step()
            yield loss.item(), [group["lr"] for group in self.optimizer.param_groups]


def seeded(*purpose):
    return torch.Generator().manual_seed(derive(0, *purpose))


def before_the_model():
    seed_host(derive(0, "build", "model"))


def warm_cosine(optimizer, peak, floor=0.0, warmup=5):
    def set_rate(done):
        share = (1 + math.cos(math.pi * (done - warmup) / (STEPS - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = peak * (done + 1) / warmup if done < warmup else floor + (peak - floor) * share

    return set_rate


def adamw(model, **options):
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], fused=True, **options)


def gpt():
    own = importlib.import_module("gpt")
    text = own.Characters(None, 64)
    before_the_model()
    model = own.GPT(text.vocab_size, 64, layers=4, heads=4, width=128, dropout=0.1)
    optimizer = model.configure_optimizers(1e-3, 0.1, (0.9, 0.99))
    set_rate = warm_cosine(optimizer, 1e-3, 1e-4)
    return Script(
        text.train, text.val, 4, model, lambda batch: model(*batch)[1], optimizer, set_rate, clip=1.0
    )


def lora():
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    corpus = importlib.import_module("language_model").Corpus(None, AutoTokenizer.from_pretrained(name), 4)
    before_the_model()
    options = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "fan_in_fan_out": True}
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], **options),
    )

    @torch.autocast("cpu", torch.bfloat16)
    def loss_of(batch):
        return model(**batch).loss

    optimizer = adamw(model, lr=1e-3, weight_decay=0.0)
    return Script(
        corpus.train, corpus.val, 1, model, loss_of, optimizer, warm_cosine(optimizer, 1e-3), clip=1.0
    )


def t5():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    dates = importlib.import_module("t5").dates(tokenizer, 200, 0)
    parts = torch.randperm(200, generator=seeded("split")).tensor_split([4])
    val, train = ([dates[index] for index in part.sort().values] for part in parts)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    optimizer = adamw(model, lr=5e-4, weight_decay=0.01)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 10, STEPS)
    return Script(
        train,
        val,
        2,
        model,
        lambda batch: model(**batch).loss,
        optimizer,
        lambda done: done and scheduler.step(),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        clip=1.0,
    )


def timm_finetune():
    import timm
    import timm.optim
    import timm.scheduler
    from torchvision.transforms import v2

    transform = timm.data.create_transform(32, is_training=True, scale=(0.7, 1.0))
    pictures = importlib.import_module("timm_finetune").Pictures
    before_the_model()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=2e-3, weight_decay=0.05, layer_decay=0.8)
    scheduler = timm.scheduler.CosineLRScheduler(
        optimizer, STEPS, t_in_epochs=False, warmup_t=5, warmup_lr_init=1e-5
    )
    mixup, loss = v2.MixUp(alpha=0.2, num_classes=10), torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    return Script(
        pictures(Digits("train"), transform),
        pictures(Digits("test"), timm.data.create_transform(32, crop_pct=1.0)),
        8,
        model,
        lambda batch: loss(model(batch[0]), batch[1]),
        optimizer,
        scheduler.step_update,
        mix=lambda batch: mixup(*batch),
    )


def detection():
    from torchvision.models.detection import FasterRCNN, anchor_utils, backbone_utils, faster_rcnn
    from torchvision.ops import Conv2dNormActivation as Conv

    scenes = importlib.import_module("detection").Scenes
    before_the_model()
    layers = torch.nn.Sequential(Conv(1, 16, stride=2), Conv(16, 32, stride=2), Conv(32, 32))
    model = FasterRCNN(
        backbone_utils.BackboneWithFPN(layers, {"2": "0"}, [32], 32),
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((18,), (28,)), ((1.0,), (1.0,))),
        box_head=faster_rcnn.TwoMLPHead(32 * 7 * 7, 128),
        box_predictor=faster_rcnn.FastRCNNPredictor(128, 11),
        min_size=64,
        max_size=96,
        image_mean=[0.0],
        image_std=[1.0],
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=32,
        box_batch_size_per_image=32,
    )
    optimizer = adamw(model, lr=2e-3)
    return Script(
        scenes(Digits("train"), 1600),
        scenes(Digits("test"), 8),
        4,
        model,
        lambda batch: sum(model(*batch).values()),
        optimizer,
        warm_cosine(optimizer, 2e-3),
        lambda samples: tuple(zip(*samples, strict=True)),
    )
