import pytest
import torch

from tui_trainer.builtin.schedules import RateTable


def table(rates, own=(0.5, 0.05)):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in own]
    return RateTable(torch.optim.SGD(groups), rates)


def epochs(scheduler, number):
    rates = []
    for _ in range(number):
        rates.append([group["lr"] for group in scheduler.optimizer.param_groups])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def test_rates_are_absolute_from_their_epoch_on_and_groups_keep_their_ratio():
    first, second = zip(*epochs(table({4: 0.003, 1: 0.1, "2": 0, 3: 0.7}), 6), strict=True)
    assert first == (0.1, 0, 0.7, 0.003, 0.003, 0.003)
    assert second == pytest.approx([rate / 10 for rate in first])


def test_the_optimizers_rates_hold_until_the_first_entry():
    assert epochs(table({3: 1.0}), 3) == [[0.5, 0.05], [0.5, 0.05], [1.0, 0.1]]


def test_a_resumed_table_keeps_its_place_and_follows_the_new_rates():
    stopped, resumed = table({2: 0.1}), table({2: 0.1, 4: 0.01})
    epochs(stopped, 2)
    resumed.optimizer.load_state_dict(stopped.optimizer.state_dict())
    resumed.load_state_dict(stopped.state_dict())
    assert [first for first, _ in epochs(resumed, 2)] == [0.1, 0.01]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{}], "must map epochs"),
        ([[0.1, 0.01]], "must map epochs"),
        ([{0: 0.1}], "at least 1"),
        ([{"late": 0.1}], "whole number"),
        ([{1: -0.1}], "at least 0"),
        ([{1: 0.1, "1": 0.2}], "twice"),
        ([{1: 0.1}, [0.0]], "cannot be 0"),
    ],
)
def test_a_wrong_table_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        table(*arguments)
