import lightning
import torch
from common import Diary, net, options, samples, schedule
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.diary = net(), Diary()

    def training_step(self, batch, _):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("count", float(self.global_step + 1), prog_bar=True)
        return loss

    def on_before_backward(self, loss):
        self.diary.backward(loss)

    def on_before_optimizer_step(self, optimizer):
        self.diary.step(optimizer.param_groups[0]["lr"])

    def validation_step(self, batch, index):
        self.log("val_score", float(self.global_step + index), sync_dist=True, batch_size=1)

    def on_train_start(self):
        torch.manual_seed(2)

    def on_train_end(self):
        self.diary.close(self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.ranks,
        strategy=options.strategy if options.ranks > 1 else "auto",
        max_steps=options.steps,
        min_steps=options.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    callbacks = list(trainer.callbacks)
    trainer.fit(Task(), DataLoader(samples(), 8, shuffle=True), DataLoader(samples(16 * options.ranks), 8))
    assert trainer.callbacks == callbacks
