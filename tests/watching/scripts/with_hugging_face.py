import torch
from common import Diary, net, options, samples, schedule
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainerCallback, TrainingArguments


class Task(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, inputs, labels):
        return {"loss": cross_entropy(self.net(inputs), labels)}


class Noting(Trainer):
    def training_step(self, *arguments, **keywords):
        loss = super().training_step(*arguments, **keywords)
        diary.backward(loss)
        return loss


class NotingRates(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        diary.step(optimizer.param_groups[0]["lr"])


model, diary = Task(), Diary()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
rows = [{"inputs": inputs, "labels": labels} for inputs, labels in samples()]
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    max_steps=options.steps,
    gradient_accumulation_steps=2,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
    report_to="tensorboard",
    ddp_backend="gloo" if options.ranks > 1 else None,
)
trainer = Noting(
    model,
    arguments,
    train_dataset=rows,
    eval_dataset=rows,
    optimizers=(optimizer, schedule(optimizer)),
    callbacks=[NotingRates()],
)
trainer.train()
diary.close(model)
if trainer.is_world_process_zero():
    trainer.state.save_to_json("state.json")
