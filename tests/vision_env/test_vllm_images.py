"""Chats with an image, on real vLLM and a tiny random LLaVA."""

import base64
import io
import json

import pytest
import real_engines
import reciter
import reciting_vllm
from differential import Case, assert_same_replies
from real_engines import count

CHAT = "/v1/chat/completions"


def make_llava(folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    tokenizer = reciter.make_tokenizer()
    size = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**size, image_size=28, patch_size=14),
        text_config=transformers.LlamaConfig(
            **size, vocab_size=len(tokenizer), initializer_range=0.15, eos_token_id=None
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    template = "{% for m in messages %}{{ m.content }}{% endfor %}\nAnswer:"
    options = {
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options).save_pretrained(folder)
    # vLLM knows the vision tower's weights by their earlier names.
    weights = load_file(path := folder / "model.safetensors")
    old, new = "vision_tower.", "vision_tower.vision_model."
    save_file(
        {name if new in name else name.replace(old, new): value for name, value in weights.items()}, path
    )
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"enable-scale-out": True, "enable-prompt-tokens-details": True}
    with reciting_vllm.serve(make_llava(tmp_path_factory.mktemp("llava")), settings, runner=1) as root:
        yield root


def chat_about(colour, **settings):
    from PIL import Image

    Image.new("RGB", (40, 40), colour).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it?"}]
    body = {
        "model": "reciter",
        "temperature": 0,
        "max_tokens": 24,
        "return_token_ids": True,
        "logprobs": True,
    }
    return body | {"messages": [{"role": "user", "content": content}]} | settings


def test_a_chat_with_an_image_goes_on_after_a_cut_at_any_token(server, tmp_path):
    no_placeholder = {str(reciter.make_tokenizer().convert_tokens_to_ids("<image>")): -100}
    cases = [
        Case(CHAT, chat_about(colour, stream=bool(cut % 2), logit_bias=no_placeholder), {}, [cut])
        for colour in ("red", "blue")
        for cut in range(2, 14)
    ]
    seen = assert_same_replies(server, tmp_path, cases, at_once=1)
    assert seen["whole"] == 0 and seen["continuations"] > 0.8 * len(cases)


def test_an_answer_that_has_the_images_placeholder_starts_over(server, tmp_path):
    placeholder = {str(reciter.make_tokenizer().convert_tokens_to_ids("<image>")): 100}
    cases = [
        Case(CHAT, chat_about("red", stream=stream, logit_bias=placeholder), {}, [4])
        for stream in (False, True)
    ]
    seen = assert_same_replies(server, tmp_path, cases, at_once=1)
    assert (seen["were cut"], seen["continuations"]) == (2, 0)


def test_a_replay_tells_two_images_apart(server, tmp_path):
    def answer(root, colour):
        return json.loads(real_engines.post(root + CHAT, chat_about(colour)))["choices"][0]["token_ids"]

    with real_engines.gateway(tmp_path, [server]) as gateway:
        red = answer(gateway, "red")
        real_engines.post(f"{gateway}/rl-checkpoint/replay", {})
        assert answer(gateway, "blue") == answer(server, "blue") != red
        assert count(gateway, "calls", "replay") == 0
        assert answer(gateway, "red") == red and count(gateway, "calls", "replay") == 1
