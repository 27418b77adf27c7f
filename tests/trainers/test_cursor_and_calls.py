"""A restart neither skips a prompt that was drawn, nor generates one again that was trained on."""

import pytest
from tiny_llama import make_model
from transformers import AutoModelForCausalLM

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.transformers import TransformersEngine

pytestmark = pytest.mark.usefixtures("one_thread")
LENGTH = 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return AutoModelForCausalLM.from_pretrained(make_model(tmp_path_factory.mktemp("model"), 1, 64))


class Job:
    """Draws from prompts 0 to 7, epoch after epoch."""

    def __init__(self, store, model):
        self.run = Checkpointer(store)
        self.capture = self.run.capture("w")
        last = self.run.restore([self.capture])
        self.state = last.state if last else {"cursor": 0, "trained": []}
        self.engine = TransformersEngine(model, None, self.capture)

    def draw_until(self, cursor):
        for at in range(self.state["cursor"], cursor):
            self.capture.begin(
                f"{at // 8}/{at % 8}", [at % 8 + 1], max_new_tokens=LENGTH, sampling={"ignore_eos": True}
            )
        self.state["cursor"] = cursor

    def generate(self, call_ids):
        for call_id in call_ids:
            self.engine.submit(call_id)
        self.engine.run()

    def train(self, call_ids):
        for call_id in call_ids:
            assert len(self.capture.prefix(call_id).token_ids) == LENGTH
            self.capture.release(call_id)
        self.state["trained"] += call_ids

    def save(self):
        self.run.save(1, [self.capture], state=self.state, calls=self.capture.calls())


@pytest.mark.parametrize(("drawn", "trained"), [(4, 2), (8, 6), (10, 6)])
def test_each_prompt_is_trained_once_also_at_the_end_of_an_epoch(tmp_path, model, drawn, trained):
    job = Job(tmp_path, model)
    job.draw_until(drawn)
    job.generate(job.capture.calls())
    job.train(job.capture.calls()[:trained])
    job.save()
    job = Job(tmp_path, model)
    job.draw_until(16)
    job.generate(job.capture.calls())
    job.train(job.capture.calls())
    assert sorted(job.state["trained"]) == [f"{epoch}/{prompt}" for epoch in (0, 1) for prompt in range(8)]
    assert job.engine.tokens_generated == LENGTH * (16 - drawn)


def test_only_the_group_that_was_running_reaches_the_engine(tmp_path, model):
    job = Job(tmp_path, model)
    job.draw_until(3)
    job.generate(["0/0", "0/2"])
    job.engine.submit("0/1")
    job.engine.step()
    job.train(["0/0", "0/2"])
    job.save()
    job = Job(tmp_path, model)
    assert job.capture.calls() == ["0/1"]
    job.generate(job.capture.calls())
    assert job.engine.tokens_generated == LENGTH - 1
