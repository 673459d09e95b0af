"""Private APIs of torch and Python. Each stands in one file, and a test here fails when it changes.

The loader's workers, Textual and Lightning have such tests beside their own.
`torch._foreach_*` is documented.
"""

import atexit
import inspect
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import tui_trainer
from tui_trainer.engine.optim.gradients import backward

SOURCE = Path(tui_trainer.__file__).parent


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)


def sequence():
    one = optimizer()
    return lr_scheduler.SequentialLR(one, [lr_scheduler.ConstantLR(one), lr_scheduler.StepLR(one, 1)], [3])


def silences_the_order_warning():
    scheduler = lr_scheduler.StepLR(one := optimizer(), 1)
    one._opt_called = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    return not caught


def lists_hooks():
    (one := optimizer()).register_step_pre_hook(print)
    return list(one._optimizer_step_pre_hooks.values()) == [print] and not one._optimizer_step_post_hooks


def is_table_of(register, table):
    with register(print) as handle:
        return table[handle.id] is print


def runs_backward_as_torch_does():
    """With the same arguments, so that a new one is not missed."""
    leaf = torch.ones((), requires_grad=True)
    with (
        mock.patch("torch.autograd._engine_run_backward") as by_torch,
        mock.patch("torch.autograd.graph._engine_run_backward") as by_us,
    ):
        leaf.backward()
        backward(leaf)
    return by_us.call_args is not None and by_us.call_args == by_torch.call_args


def counts_a_waiting_profiler():
    known = torch.autograd.profiler.KinetoStepTracker._step_dict
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)):
        during = "ProfilerStep" in known
    return during and "ProfilerStep" not in known


def prepares_each_profiler():
    kind = torch.autograd.profiler.profile
    with mock.patch.object(kind, "_prepare_trace", autospec=True, side_effect=kind._prepare_trace) as prepare:
        for profiler in (kind(), torch.profiler.profile(acc_events=True)):
            with profiler:
                pass
    return prepare.call_count == 2


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


LAYER, ALL_LAYERS, HOOKS = nn.Identity(), nn.modules.module, "engine/compute/forward_hooks.py"
USES = {
    "_forward_hooks": (HOOKS, lambda: is_table_of(LAYER.register_forward_hook, LAYER._forward_hooks)),
    "_forward_pre_hooks": (
        HOOKS,
        lambda: is_table_of(LAYER.register_forward_pre_hook, LAYER._forward_pre_hooks),
    ),
    "_global_forward_hooks": (
        HOOKS,
        lambda: is_table_of(ALL_LAYERS.register_module_forward_hook, ALL_LAYERS._global_forward_hooks),
    ),
    "_global_forward_pre_hooks": (
        HOOKS,
        lambda: is_table_of(
            ALL_LAYERS.register_module_forward_pre_hook, ALL_LAYERS._global_forward_pre_hooks
        ),
    ),
    "_fused_adam_": ("engine/optim/fused_adam.py", lambda: torch._fused_adam_ and torch._fused_adamw_),
    "_optimizer_step_pre_hooks": ("engine/optim/fused_adam.py", lists_hooks),
    "_engine_run_backward": ("engine/optim/gradients.py", runs_backward_as_torch_does),
    "_disable_dynamo": ("watching/patching.py", lambda: torch._disable_dynamo(lambda: True)()),
    "_opt_called": ("engine/optim/schedule.py", silences_the_order_warning),
    "_milestones": ("engine/optim/adapter.py", lambda: sequence()._milestones == [3]),
    "_schedulers": ("engine/optim/adapter.py", lambda: len(sequence()._schedulers) == 2),
    "_buffers": ("nested.py", lambda: "running_mean" in nn.BatchNorm1d(1)._buffers),
    "_parameters": ("nested.py", lambda: list(nn.Linear(1, 1)._parameters) == ["weight", "bias"]),
    "_version": ("nested.py", lambda: torch.zeros(1).add_(1)._version == 1),
    "_apply": ("engine/compute/hardware.py", lambda: not nn.Linear(1, 1)._apply(torch.zeros_like).weight),
    "_metadata": ("engine/checkpoints/snapshot.py", lambda: "" in nn.Linear(1, 1).state_dict()._metadata),
    "_C": ("engine/checkpoints/snapshot.py", lambda: torch._C.DisableTorchFunctionSubclass),
    "_make_wrapper_subclass": (
        "engine/checkpoints/snapshot.py",
        lambda: torch.Tensor._make_wrapper_subclass(Subclass, [2], strides=[1]).data_ptr() == 0,
    ),
    "_functions": (
        "engine/parallel/batchnorm.py",
        lambda: (
            " ".join(inspect.signature(nn.modules._functions.SyncBatchNorm.forward).parameters)
            == "self input weight bias running_mean running_var eps momentum process_group world_size"
        ),
    ),
    "_abort_process_group": (
        "engine/parallel/distributed.py",
        lambda: torch.distributed.distributed_c10d._abort_process_group,
    ),
    "_check_reducer_finalized": (
        "engine/parallel/replica.py",
        lambda: nn.parallel.DistributedDataParallel._check_reducer_finalized,
    ),
    "_profiler_enabled": ("engine/profiling.py", lambda: not torch.autograd._profiler_enabled()),
    "_step_dict": ("engine/profiling.py", counts_a_waiting_profiler),
    "_prepare_trace": ("engine/profiling.py", prepares_each_profiler),
    "_is_view": (
        "engine/parallel/sharded.py",
        lambda: torch.ones(2)[:1]._is_view() and not torch.ones(2)._is_view(),
    ),
    "_run_exitfuncs": ("launch/process/exiting.py", lambda: atexit._run_exitfuncs),
    "_python_dispatch": (
        "engine/parallel/replica.py",
        lambda: torch.utils._python_dispatch.TorchDispatchMode,
    ),
}


def test_attention_sets_its_parameters_by_the_name_that_we_call():
    assert hasattr(nn.MultiheadAttention, "_reset_parameters")  # engine/compute/meta.py


@pytest.mark.parametrize("name", USES)
def test_it_is_as_we_expect_and_stands_in_one_file(name):
    file, holds = USES[name]
    assert holds()
    use = re.compile(rf"(?<!self)\.{name}\b")
    using = [path for path in SOURCE.rglob("*.py") if use.search(path.read_text(encoding="utf-8"))]
    assert using == [SOURCE / file]
