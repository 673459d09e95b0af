import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import near, refusal
from tests.engine.jobs import weighted
from tests.engine.plain import plain_job
from tests.support.training import small_job, train


def own_loss(scores, labels):
    return cross_entropy(scores, labels)


def ramped_loss(scores, labels, context):
    return cross_entropy(scores, labels) * context.step / 18


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "is_inside"),
    [("CrossEntropyLoss", True), (own_loss, True), (ramped_loss, False), (weighted(), False)],
)
def test_a_loss_that_never_changes_is_in_the_models_graph(loss, is_inside):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    keys = {"loss": loss, "metrics": ["accuracy"], "data": {"drop_last": True}}
    compiled = train(plain_job(compile={"backend": backend, "fullgraph": True}, **keys)[0])
    (graph,) = graphs
    assert "linear" in graph and ("cross_entropy" in graph) == is_inside
    eager = train(plain_job(**keys)[0])
    torch.testing.assert_close(compiled.weights(), eager.weights(), rtol=0, atol=0)
    for name in ("train/loss", "train/accuracy"):
        assert compiled.values(name) == near(eager.values(name))
    assert compiled.status.tokens_per_second is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("{full_graph: true}", "did you mean `fullgraph`"),
        ("{backend: inducter}", "Invalid backend"),
        pytest.param("{mode: fastest}", "Unrecognized mode", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_option_is_refused_before_training(options, words):
    reason = refusal(small_job(), f"compile={options}")
    assert "compile" in reason and words in reason
