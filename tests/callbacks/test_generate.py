import pytest
import torch

from tests.callbacks.parts import Letters, Writer
from tests.callbacks.tools import assert_resumes_exactly, ours, own, refusal
from tests.support.training import Trained, assert_identical, small_job, train
from tui_trainer.run.events import Sample
from tui_trainer.run.journal import surviving_events


def job(model=None, **arguments):
    usual = {"prompts": ["ab", "c"], "tokenizer": own("Letters"), "every_steps": 4, "max_new_tokens": 12}
    model = model or own("Writer", dropout=0.3, batch_norm=True)
    return small_job(model=model, callbacks={"text": ours("Generate", **usual | arguments)})


def samples(run):
    return [(one.step, one.name, one.text) for one in surviving_events(run.folder.journal, [Sample])]


def test_sampling_changes_nothing_and_is_the_same_after_a_resume_and_a_rewind():
    config = job(every_epochs=1)
    whole = assert_resumes_exactly(config)
    assert_identical(whole, train(config | {"callbacks": {}}, run_dir="without"))
    assert [step for step, name, _ in samples(whole) if name == "text/2"] == [4, 6, 8, 12, 16, 18]
    assert len({text for *_, text in samples(whole)}) == 12
    rewound = train(config, run_dir="rewound", at={4: "save", 13: "rewind 4"})
    assert samples(whole) == samples(Trained("broken")) == samples(rewound)


def test_the_text_is_what_the_model_generates():
    run = train(job(every_steps=18, do_sample=False))
    model = Writer(0.3, batch_norm=True).eval()
    model.load_state_dict(run.weights())
    made = model.generate(torch.tensor([[0, 1]]), 12, do_sample=False)
    first = run.events(Sample)[0]
    assert (first.name, first.text, first.given) == ("text/1", Letters().decode(made[0]), 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompts": [1]}, "prompts must be text or a list of texts"),
        ({"prompts": "xyz"}, "the prompt 'xyz' cannot be encoded"),
        ({"prompts": ""}, "no token to start from"),
        ({"tokenizer": "gpt2"}, "tokenizer must be an object with encode(text) and decode(ids), not 'gpt2'"),
        ({"every_steps": None}, "give every_steps or every_epochs"),
        ({"temprature": 2}, "unexpected keyword argument 'temprature'"),
        ({"model": ours("Linear", in_features=4, out_features=3)}, "a Linear, has no method `generate`"),
    ],
)
def test_what_cannot_work_is_refused_before_training(arguments, words):
    reason = refusal(job(**arguments))
    assert "callbacks.text" in reason and words in reason


def test_a_later_failure_costs_only_the_sample():
    class Tiring(Writer):
        calls = 0

        def generate(self, idx, max_new_tokens):
            self.calls += 1
            if self.calls > 3:
                raise RuntimeError("out of memory")
            return super().generate(idx, max_new_tokens)

    run = train(job(Tiring()))
    assert run.status.step == 18 and [step for step, *_ in samples(run)] == [4, 4]
    assert run.log.count("out of memory") == 1 and "no sample at step 8" in run.log
