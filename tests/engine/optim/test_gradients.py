import pytest
import torch

from tui_trainer.engine.optim.gradients import backward


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_backward_accumulates_and_frees_the_graph(dtype):
    leaf = torch.tensor([1.0, 2.0], dtype=dtype, requires_grad=True)
    for _ in range(2):
        backward(loss := leaf.square().sum())
    assert leaf.grad.tolist() == [4, 8] and not leaf.grad.requires_grad
    with pytest.raises(RuntimeError, match="a second time"):
        backward(loss)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (torch.ones(()), "does not require grad"),
        (torch.ones(2, requires_grad=True), "only for scalar"),
        (torch.ones((), dtype=torch.complex64, requires_grad=True), "only for real"),
    ],
)
def test_backward_refuses_what_torch_refuses(loss, words):
    with pytest.raises(RuntimeError, match=words):
        backward(loss)


def test_a_tensor_subclass_gets_its_own_backward():
    class Loss(torch.Tensor):
        def backward(self):
            calls.append(self)

    calls = []
    backward(torch.ones((), requires_grad=True).as_subclass(Loss))
    assert len(calls) == 1
