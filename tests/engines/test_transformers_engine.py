"""The engine on real transformers models: tiny random ones for its logic, and a trained one end to end."""

import numpy as np
import pytest
import torch
import transformers

from rl_checkpoint import Capture, Receipt, open_sink, restore
from rl_checkpoint.engines.model_facts import model_facts
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.errors import CheckpointError

pytestmark = pytest.mark.usefixtures("one_thread")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
SIZE = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(vocab_size=300, attention_dropout=0.5, **SIZE),
    "learned positions": lambda: transformers.GPT2Config(
        vocab_size=300,
        n_embd=16,
        n_layer=2,
        n_head=2,
        initializer_range=0.3,
        bos_token_id=1,
        eos_token_id=EOS,
    ),
    "sliding window": lambda: transformers.MistralConfig(vocab_size=300, sliding_window=4, **SIZE),
    "hybrid": lambda: transformers.Lfm2Config(vocab_size=300, layer_types=["conv", "full_attention"], **SIZE),
}


def tiny(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)


@pytest.fixture
def model():
    return tiny(CONFIGS["llama"]())


class Worker:
    """An engine and its capture. `restart` goes through the sink, and keeps nothing else."""

    def __init__(self, model, tokenizer=None, **options):
        self.model, self.tokenizer = model, tokenizer
        self.sink = open_sink("memory://")
        self.capture = Capture(self.sink)
        self.engine = TransformersEngine(model, tokenizer, self.capture, **options)

    def begin(self, call_id="c", prompt=(5, 6, 7), limit=8, keep_open=False, **sampling):
        self.capture.begin(call_id, prompt, max_new_tokens=limit, sampling=sampling)
        self.engine.submit(call_id, keep_open=keep_open)
        return self

    def steps(self, count):
        for _ in range(count):
            self.engine.step()
        return self

    def restart(self, **options):
        restored = restore(self.sink, Receipt.from_bytes(self.capture.cut().to_bytes()))
        assert not restored.problems
        self.capture = Capture(self.sink)
        self.engine = TransformersEngine(self.model, self.tokenizer, self.capture, **options)
        for call_id, prefix in restored.prefixes.items():
            self.capture.resume(prefix)
            self.engine.submit(call_id)
        return self

    def tokens(self, call_id="c"):
        return self.capture.prefix(call_id).token_ids.tolist()

    def finish(self):
        self.engine.run()
        return {c: (self.tokens(c), self.capture.prefix(c).finish_reason) for c in self.capture.calls()}


def count_forwards(model):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def mixed_calls(worker, **sampling):
    for number, (length, limit) in enumerate([(3, 9), (11, 3), (1, 12), (6, 7), (6, 5)]):
        worker.begin(f"c{number}", list(range(10, 10 + length)), limit, **sampling)
    return worker


def plain_logprobs(model, prefix):
    """From one forward pass with no cache, padding or batch."""
    ids = torch.tensor([[*prefix.prompt_ids.tolist(), *prefix.token_ids.tolist()]])
    start = len(prefix.prompt_ids)
    with torch.no_grad():
        return (
            model(ids).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None])[:, 0].numpy()
        )


@pytest.mark.parametrize("kind", CONFIGS)
def test_logprobs_are_raw_and_right_as_calls_join_and_leave(kind):
    model = tiny(CONFIGS[kind]())
    worker = mixed_calls(Worker(model, batch_size=3), temperature=0.7, top_k=20, ignore_eos=True)
    assert [len(tokens) for tokens, _ in worker.finish().values()] == [9, 3, 12, 7, 5]
    for call_id in worker.capture.calls():
        prefix = worker.capture.prefix(call_id)
        np.testing.assert_allclose(prefix.logprobs, plain_logprobs(model, prefix), atol=1e-4)


def test_greedy_is_what_transformers_generates(model):
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, repetition_penalty=1.3)[0, 3:]
    assert Worker(model).begin(temperature=0, repetition_penalty=1.3).finish()["c"][0] == expected.tolist()


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"seed": 3, "top_k": 30, "top_p": 0.9},
        {"top_k": 3, "repetition_penalty": 1.3, "presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"min_tokens": 4, "stop_token_ids": list(range(200))},
    ],
)
def test_a_resumed_call_goes_on_as_it_would_have_in_any_batch(model, sampling):
    whole = mixed_calls(Worker(model), **sampling).finish()
    total = sum(len(tokens) for tokens, _ in whole.values())
    for cut in (0, 1, 3, 6):
        worker = mixed_calls(Worker(model, batch_size=2), **sampling).steps(cut)
        before = worker.engine.tokens_generated
        assert worker.restart(batch_size=3).finish() == whole
        assert before + worker.engine.tokens_generated == total


def test_samples_of_one_prompt_differ_and_share_its_prefill(model):
    forwards = count_forwards(model)
    worker = Worker(model).begin("p/0").begin("p/1").steps(1)
    assert len(forwards) == 1
    results = worker.finish()
    assert results["p/0"] != results["p/1"]


def test_prompts_are_prefilled_together_unless_padding_would_cost_more(model):
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
        worker = mixed_calls(Worker(model).begin("long", [7] * 400, 3), ignore_eos=True).steps(1)
    assert shapes == [(1, 400), (4, 11)]
    for call_id in worker.finish():
        prefix = worker.capture.prefix(call_id)
        np.testing.assert_allclose(prefix.logprobs, plain_logprobs(model, prefix), atol=1e-4)


@pytest.mark.parametrize("window", [None, 64])
def test_longrope_gives_the_same_tokens_across_a_cut_and_beside_any_call(window):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0, 8.0, 16.0, 32.0]}
    lengths = {
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 16,
        "sliding_window": window,
    }
    model = tiny(
        transformers.Phi3Config(vocab_size=300, pad_token_id=0, rope_parameters=rope, **lengths, **SIZE)
    )
    calls = {"crossing": (range(10, 22), 24), "short": (range(30, 33), 8), "long": (range(40, 60), 12)}

    def start(names):
        worker = Worker(model)
        for name in names:
            worker.begin(name, list(calls[name][0]), calls[name][1], ignore_eos=True)
        return worker

    alone = {name: start([name]).finish()[name] for name in calls}
    for cut in (0, 4, 5, 9):
        worker = start(calls).steps(cut).restart()
        assert worker.finish() == alone
    for name in calls:
        prefix = worker.capture.prefix(name)
        ids = torch.tensor([[*prefix.prompt_ids.tolist(), *prefix.token_ids.tolist()]])
        with torch.no_grad():
            ends = range(len(prefix.prompt_ids), ids.shape[1])
            plain = [model(ids[:, :end]).logits[0, -1].log_softmax(0)[ids[0, end]] for end in ends]
        np.testing.assert_allclose(prefix.logprobs, plain, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (lambda: transformers.MptConfig(max_seq_len=12), 12),
        (lambda: transformers.GPT2Config(n_positions=12), 12),
        (lambda: transformers.BloomConfig(), None),
        (lambda: transformers.LlavaConfig(text_config={"max_position_embeddings": 12}), 12),
        (lambda: stretched(16, rope_type="yarn", factor=4.0, original_max_position_embeddings=16), 64),
        (lambda: stretched(64, rope_type="yarn", factor=4.0, original_max_position_embeddings=16), 64),
        (lambda: stretched(16, rope_type="linear", factor=2.0), 32),
        # Beyond its length, dynamic scaling would encode all earlier positions anew for each token.
        (lambda: stretched(16, rope_type="dynamic", factor=2.0), 16),
    ],
)
def test_the_context_length_is_read_under_each_of_its_names(config, length):
    assert model_facts(config(), None).context_length == length


def stretched(length, **rope):
    return transformers.LlamaConfig(
        max_position_embeddings=length, rope_parameters={"rope_theta": 1e4} | rope
    )


@pytest.mark.slow
def test_a_compiled_model_and_top_k_of_minus_1_work(model):
    compiled = torch.compile(model, backend="eager", dynamic=True)
    assert Worker(compiled).begin(limit=3, top_k=-1).finish() == Worker(model).begin(limit=3).finish()


def test_an_image_placeholder_is_refused_by_name(model):
    model.config.image_token_id = 6
    with pytest.raises(CheckpointError, match="call 'c': token 6 stands for an image"):
        Worker(model).begin()


def test_limit_8_cut_at_5_gives_3_more_also_over_two_restarts(model):
    whole = Worker(model).begin().finish()
    worker = Worker(model).begin().steps(5).restart()
    assert (worker.finish(), worker.engine.tokens_generated) == (whole, 3)
    worker = Worker(model).begin().steps(5).restart().steps(1).restart()
    assert (worker.finish(), worker.engine.tokens_generated) == (whole, 2)
    assert (len(whole["c"][0]), whole["c"][1]) == (8, "length")


def test_the_models_own_limit_counts_the_prefix(model):
    model.config.max_position_embeddings = 3 + 8
    worker = Worker(model).begin(limit=None).steps(5).restart()
    assert (worker.engine.run(), worker.engine.tokens_generated) == ({"c": "length"}, 3)


@pytest.mark.parametrize(("tokens", "reason"), [([9] * 8, "length"), ([9, EOS], "stop")])
def test_a_cut_before_the_finish_event_makes_no_engine_call(model, tokens, reason):
    forwards = count_forwards(model)
    worker = Worker(model).begin()
    worker.capture.append("c", tokens, [-1.0] * len(tokens))
    assert worker.restart().finish() == {"c": (tokens, reason)}
    assert worker.restart().finish() == {"c": (tokens, reason)}
    assert not forwards


def scripted(tokenizer, script):
    """A real model whose logits are bent so that, after a three-token prompt, it says `script`."""
    model = tiny(transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZE))

    def bend(_module, _args, arguments, output):
        output.logits[0, -1, script[int(arguments["position_ids"][0, -1]) - 2]] += 100

    model.register_forward_hook(bend, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("pieces", "stop", "kept", "reason"),
    [
        (["42", "</", "ans", "wer", ">", " more"], "</answer>", "42</answer>", "stop"),
        (["42", "</", "ans", "ible", ">", " more"], "</answer>", "42</ansible> more", "length"),
        (["h", "e", "l", "lo", "🦩", "語", " more"], "🦩語", "hello🦩語", "stop"),
    ],
)
def test_stop_strings_odd_splits_and_half_characters_across_every_cut(tokenizer, pieces, stop, kept, reason):
    script = [token for piece in pieces for token in tokenizer.encode(piece)]
    if "🦩" in pieces:
        assert script != tokenizer.encode("".join(pieces))
        assert tokenizer.decode(script[:5]).endswith("\ufffd")
    model = scripted(tokenizer, script)
    for cut in range(len(script) + 1):
        worker = Worker(model, tokenizer).begin(limit=len(script), stop=[stop]).steps(cut).restart()
        tokens, why = worker.finish()["c"]
        assert (tokenizer.decode(tokens), why) == (kept, reason)
        assert tokens == script[: len(tokens)]


def test_an_abort_keeps_the_tokens_and_leaves_the_call_open(model):
    whole = Worker(model).begin().begin("other").finish()
    worker = Worker(model).begin().begin("other").steps(5)
    worker.engine.abort("c")
    assert worker.finish() == {"c": (whole["c"][0][:5], None), "other": whole["other"]}
    assert worker.restart().finish() == whole


def test_tokens_after_a_weight_update_are_wholly_of_the_new_weights(model):
    worker = Worker(model, policy_version=2).begin(ignore_eos=True).steps(3)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    worker.engine.weights_updated(4)
    worker.finish()
    prefix = worker.capture.prefix("c")
    assert prefix.policy_versions.tolist() == [2] * 3 + [4] * 5
    np.testing.assert_allclose(prefix.logprobs[3:], plain_logprobs(model, prefix)[3:], atol=1e-4)
    with pytest.raises(CheckpointError, match="at least 4"):
        worker.engine.weights_updated(3)


def test_tokens_of_a_newer_policy_are_refused(model):
    with pytest.raises(CheckpointError, match="'c' has tokens of policy version 57"):
        Worker(model, policy_version=57).begin().steps(1).restart(policy_version=50)


def test_a_call_kept_open_takes_tool_output_and_another_turn(model):
    worker = Worker(model).begin(keep_open=True, min_tokens=2, stop_token_ids=list(range(290)))
    assert worker.engine.run() == {"c": "stop"}
    worker.capture.append_context("c", [8, EOS])
    worker.restart().finish()
    prefix = worker.capture.prefix("c")
    assert (prefix.loss_mask.tolist(), prefix.finish_reason) == ([1, 1, 1, 0, 0, 1, 1, 1], "stop")


def test_a_step_that_raises_loses_nothing(model):
    whole = mixed_calls(Worker(model)).finish()
    worker = mixed_calls(Worker(model)).steps(2)

    def fail(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(fail)  # The first layer's cache has grown by then.
    with pytest.raises(KeyboardInterrupt):
        worker.engine.step()
    hook.remove()
    assert worker.finish() == whole


def test_a_call_released_in_flight_is_named_and_the_others_go_on(model):
    whole = Worker(model).begin().finish()
    worker = Worker(model).begin("gone").begin().steps(2)
    worker.capture.release("gone")
    with pytest.raises(CheckpointError, match="gone"):
        worker.engine.step()
    worker.engine.abort("gone")
    assert worker.finish() == whole


def test_nan_logits_are_not_captured(model):
    worker = Worker(model).begin().steps(2)
    with torch.no_grad():
        model.lm_head.weight[0] = torch.nan
    with pytest.raises(CheckpointError, match="NaN"):
        worker.engine.step()
    assert len(worker.tokens()) == 2


def test_a_model_in_training_mode_decodes_without_dropout(model):
    whole = Worker(model).begin().finish()
    assert Worker(model.train()).begin().finish() == whole
    assert all(module.training for module in model.modules())


def test_a_grammar_is_refused(model):
    capture = Capture(open_sink("memory://"))
    capture.begin("a", [1], sampling={"structured_outputs": {"regex": "a+"}})
    with pytest.raises(ValueError, match="call 'a': structured_outputs needs vLLM"):
        TransformersEngine(model, None, capture).submit("a")


def test_bad_use_is_refused(model):
    worker = Worker(model).begin()
    with pytest.raises(CheckpointError, match="already submitted"):
        worker.engine.submit("c")
    with pytest.raises(CheckpointError, match="'typo': unknown sampling setting"):
        worker.begin("typo", top_q=1)
    with pytest.raises(CheckpointError, match="batch_size"):
        Worker(model, batch_size=0)
    assert worker.engine.pending == 1


def test_a_trained_model_resumes_identically(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, local_files_only=True
    )

    def start():
        worker = Worker(model, tokenizer)
        worker.begin("a", tokenizer.encode("Once upon a time"), 10, seed=1, top_p=0.9, presence_penalty=0.5)
        return worker.begin("b", tokenizer.encode("1, 2, 3,"), 10, temperature=0, stop=["5, 6"])

    whole = start().finish()
    assert (tokenizer.decode(whole["b"][0]), whole["b"][1]) == (" 4, 5, 6", "stop")
    assert start().steps(6).restart().finish() == whole
