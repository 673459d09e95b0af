"""Ways in which other trainers have been reported to train wrongly without a word."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.support.parts import points
from tests.support.training import scripted, train


def by_hand(model, optimizer, loader=None, each_epoch=lambda epoch: None, loss=cross_entropy):
    for epoch in (1, 2, 3):
        model.train()
        each_epoch(epoch)
        for inputs, labels in batches() if loader is None else loader:
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
    return model


def resumed(new_config, step):
    """Each launch gets objects of its own, as a new process would."""
    train(new_config(), run_dir="resumed", at={step: "quit"}, code=75)
    return train(new_config(), run_dir="resumed")


# Models


def test_a_callback_that_leaves_the_model_in_eval_mode_does_not_switch_off_training_mode():
    class Samples:
        def epoch_end(self, run):
            run.model.eval()(torch.zeros(1, 4))

    config, model = plain_job(batch_norm=True, callbacks={"samples": Samples()})
    assert_same_weights(train(config), by_hand(model, sgd(model)))


def test_a_step_function_that_leaves_eval_mode_on_does_not_carry_it_into_the_next_epoch():
    def sampling_at_the_end(model, batch, context):
        loss = cross_entropy(model(batch[0]), batch[1])
        if context.batch_index == 5:
            model.eval()
        return loss

    config, model = plain_job(batch_norm=True, step=sampling_at_the_end)
    assert_same_weights(train(config), by_hand(model, sgd(model)))


def test_a_pass_without_gradients_does_not_cut_off_the_next_under_autocast():
    def self_conditioned(model, batch, context):
        with torch.no_grad():
            model(batch[0])
        return cross_entropy(model(batch[0]), batch[1])

    config, model = plain_job(batch_norm=True, step=self_conditioned, precision="bf16")
    optimizer = sgd(model)
    for inputs, labels in 3 * list(batches()):
        optimizer.zero_grad()
        with torch.no_grad(), torch.autocast("cpu"):
            model(inputs)
        with torch.autocast("cpu"):
            loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    assert_same_weights(train(config), model)


def test_an_average_keeps_the_vectors_of_spectral_norm_at_unit_length():
    config, _ = plain_job(callbacks={"ema": {"_target_": "EMA", "decay": 0.9}})
    nn.utils.parametrizations.spectral_norm(config["model"][0])
    average = train(config).checkpoint()["models"]["ema"]
    vectors = [average[f"0.parametrizations.weight.0.{name}"] for name in ("_u", "_v")]
    assert [float(vector.norm()) for vector in vectors] == pytest.approx([1, 1])


class Merging(nn.Linear):
    """Adds its adapter to the weights while in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 3)
        self.adapter, self.merged = nn.Parameter(torch.zeros(3, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.adapter.T)


def test_an_adapter_that_merges_in_eval_mode_is_saved_unmerged_also_in_an_average():
    ema = {"_target_": "EMA", "decay": 0.5}
    config, _ = plain_job(data={"val": points(10, seed=1)}, callbacks={"ema": ema})
    config["model"] = Merging()
    model = copy.deepcopy(config["model"])
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    average.update_parameters(model)
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    run = train(config)
    assert_same_weights(run, by_hand(model, optimizer), 1e-6)
    torch.testing.assert_close(run.checkpoint()["models"]["ema"], average.module.state_dict())


# Optimizers and schedulers


def test_a_rate_that_a_callback_writes_into_the_optimizer_is_used():
    def decay(optimizer, epoch):
        optimizer.param_groups[0]["lr"] = 0.1 / epoch

    class Decay:
        def epoch_start(self, run):
            decay(run.optimizer, run.epoch)

    def job():
        return plain_job(callbacks={"decay": Decay()})[0]

    model = plain_job()[1]
    optimizer = sgd(model)
    by_hand(model, optimizer, each_epoch=functools.partial(decay, optimizer))
    assert_same_weights(resumed(job, 8), model, 1e-6)


def test_a_rate_that_the_optimizer_adapts_by_itself_is_used():
    class Adapting(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] *= 0.8

    config, model = plain_job(optimizer=functools.partial(Adapting, lr=0.1))
    assert_same_weights(train(config), by_hand(model, Adapting(model.parameters(), lr=0.1)), 1e-6)


def test_a_scheduled_weight_decay_survives_a_resume():
    def grow(optimizer, epoch):
        optimizer.param_groups[0]["weight_decay"] = 0.1 * epoch

    class Grow:
        def epoch_start(self, run):
            grow(run.optimizer, run.epoch)

    model = plain_job()[1]
    optimizer = sgd(model)
    by_hand(model, optimizer, each_epoch=functools.partial(grow, optimizer))
    assert_same_weights(resumed(lambda: plain_job(callbacks={"grow": Grow()})[0], 8), model)


class MasterWeights(torch.optim.Optimizer):
    """Keeps the weights of a half-precision model in full precision."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                master = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(master.sub_(parameter.grad, alpha=group["lr"]))


def test_an_optimizers_state_keeps_its_precision_across_a_resume():
    inputs, labels = points().tensors
    halves = TensorDataset(inputs.bfloat16(), labels)

    def job():
        config, _ = plain_job(data={"train": halves}, optimizer=functools.partial(MasterWeights))
        config["model"].bfloat16()
        return config

    model = job()["model"]
    assert_same_weights(resumed(job, 8), by_hand(model, MasterWeights(model.parameters()), batches(halves)))


class Sharpness(torch.optim.SGD):
    """Steps by the gradient at a point uphill, as SAM does."""

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        before = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter.add_(parameter.grad, alpha=0.05)
        with torch.enable_grad():
            closure()
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old)
        super().step()


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_a_closure_gives_new_gradients_and_they_are_clipped(clip_norm):
    config, model = plain_job(optimizer=functools.partial(Sharpness, lr=0.1), train={"clip_norm": clip_norm})
    optimizer = Sharpness(model.parameters(), lr=0.1)

    def closure(inputs, labels):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm or torch.inf)

    for batch in 3 * list(batches()):
        closure(*batch)
        optimizer.step(functools.partial(closure, *batch))
    assert_same_weights(train(config), model, 1e-6)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_weight_that_the_optimizer_lists_twice_is_clipped_once():
    def listing_twice(model):
        return torch.optim.SGD([*model.parameters(), model[0].weight], lr=0.1)

    config, model = plain_job(train={"clip_norm": 0.1})
    run = train(config | {"optimizer": listing_twice(config["model"])})
    optimizer = listing_twice(model)

    @optimizer.register_step_pre_hook
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    assert_same_weights(run, by_hand(model, optimizer), 1e-6)


class OwnPlateau(ReduceLROnPlateau):
    pass


@pytest.mark.parametrize(
    "scheduler",
    [functools.partial(ReduceLROnPlateau, patience=0), {"_target_": OwnPlateau, "patience": 0}],
    ids=["partial", "subclass"],
)
def test_plateau_decay_never_takes_a_rising_score_for_a_worse_one(scheduler):
    run = train(scripted([1, 2, 3, 4], scheduler=scheduler), "train.scheduler_interval=epoch", code=None)
    if run.ending.exit_code:
        assert "contradicts the monitor" in run.ending.reason
    else:
        assert list(run.values("lr").values()) == pytest.approx([0.01] * 4)


def test_class_weights_with_accumulation_equal_one_batch():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
    config, model = plain_job(loss=loss, train={"accumulate": 3})
    assert_same_weights(train(config), by_hand(model, sgd(model), batches(size=12), loss=loss), 1e-6)


# Data


class Fading(torch.utils.data.Dataset):
    """Its augmentation can be switched off for the last epochs."""

    def __init__(self):
        self.points, self.shift = points(), 1.0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, label = self.points[index]
        return inputs + self.shift, label


def test_a_change_to_the_data_set_between_epochs_reaches_the_workers():
    def fade(dataset, epoch):
        dataset.shift = float(epoch < 3)

    class Fade:
        def epoch_start(self, run):
            fade(run.dataset, run.epoch)

    config, model = plain_job(data={"train": Fading(), "workers": 1}, callbacks={"fade": Fade()})
    dataset = Fading()
    by_hand(model, sgd(model), batches(dataset), functools.partial(fade, dataset))
    assert_same_weights(train(config), model)


class Reshuffling:
    """A sampler that counts its own passes."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(22, generator=torch.Generator().manual_seed(self.passes)).tolist())

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_is_asked_once_for_each_pass(workers):
    config, model = plain_job(data={"train": Fading(), "sampler": Reshuffling(), "workers": workers})
    by_hand(model, sgd(model), DataLoader(Fading(), 4, sampler=Reshuffling()))
    assert_same_weights(train(config), model)


@pytest.mark.parametrize("step", [2, 8])
def test_a_samplers_state_is_resumed(step):
    model = plain_job()[1]
    by_hand(model, sgd(model), DataLoader(points(), 4, sampler=Reshuffling()))
    assert_same_weights(resumed(lambda: plain_job(data={"sampler": Reshuffling()})[0], step), model)


def test_the_labels_that_a_sampler_reads_are_those_of_the_share_left_for_training():
    dataset, seen = points(40), []
    dataset.targets = dataset.tensors[1].tolist()

    def class_one(dataset):
        return [index for index in range(len(dataset)) if dataset.targets[index] == 1]

    def noting(model, batch, context):
        seen.extend(batch[1].tolist() if context.training else [])
        return cross_entropy(model(batch[0]), batch[1])

    sampler = {"_target_": class_one, "dataset": {"_ref_": "data.train"}}
    train(plain_job(data={"train": dataset, "val": 0.25, "sampler": sampler}, step=noting)[0])
    assert set(seen) == {1}


class Reader(IterableDataset):
    """Goes on where it was left, as a reader of a file or a queue does."""

    def __init__(self):
        self.samples = iter(3 * list(points(24)))

    def __iter__(self):
        return self.samples


def test_a_look_at_the_first_batch_takes_nothing_from_a_stream():
    class Look:
        def start(self, run):
            run.example_batch()

    config, model = plain_job(data={"train": Reader()}, train={"epochs": 1}, callbacks={"look": Look()})
    assert_same_weights(train(config), by_hand(model, sgd(model), batches(points(24))))


@pytest.mark.parametrize("claimed", [10, 40])
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
def test_a_stream_with_a_wrong_length_is_trained_whole_and_evaluated(claimed):
    class Estimated(IterableDataset):
        def __len__(self):
            return claimed

        def __iter__(self):
            return iter(points())

    config, model = plain_job(data={"train": Estimated(), "val": points(10)}, train={"accumulate": 4})
    run = train(config)
    assert_same_weights(run, by_hand(model, sgd(model), batches(size=16)), 1e-6)
    assert list(run.values("val/loss")) == [2, 4, 6]


@pytest.mark.parametrize("step", [6, 12])
def test_a_resume_at_an_epochs_end_skips_no_epoch_of_a_loader(step):
    def job():
        return plain_job(data={"train": batches()})[0]

    model = job()["model"]
    assert_same_weights(resumed(job, step), by_hand(model, sgd(model)))
