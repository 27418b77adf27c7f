"""A real, tiny Llama whose weights are set by hand, so that it recites the end of its prompt.

Its one attention head looks `SPAN` tokens back, by the rotary positions, and it writes the token that it
finds there. For `ANY` it writes a letter at random. A prompt that has `NOISE`, as the library's probes do,
gets only random letters.
"""

import json
import string
from pathlib import Path

SPAN = 96
NOISE, PAD, START, END, MARK, ANY = (
    f"<|{name}|>" for name in ("noise", "pad", "im_start", "im_end", "mark", "any")
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WORDS = [
    " the",
    " cold",
    "END",
    "ND.",
    "Q:",
    "\nQ",
    "\n\n",
    " and",
    '{"name": "',
    '", "arguments": ',
    "weather",
]
WORDS += ['{"town": ', '"Oslo"', "é", "猫"]
ACROSS_CHARACTERS = [b" \xe2", b"\x82\xac", b"\xac!", b"\xf0\x9f"]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"town": "%s"}}\n</tool_call>'
FIRST_TURN = f"<think>I ask.</think>I will look it up for you now.{CALL % 'Oslo'}{END}"
LAST_TURN = (
    f"<think>I know now what to say.</think>It is cold in Oslo, and it will stay so all week long.{END}"
)
_TURN_END = f"{END}{START}assistant\n"


def make_tokenizer():
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    vocabulary, merges = {name: at for at, name in enumerate([NOISE, *letters.values()])}, []
    for word in [*(word.encode() for word in WORDS), *ACROSS_CHARACTERS]:
        spelled = "".join(letters[byte] for byte in word)
        for length in range(2, len(spelled) + 1):
            if spelled[:length] not in vocabulary:
                vocabulary[spelled[:length]] = len(vocabulary)
                merges.append((spelled[: length - 1], spelled[length - 1]))
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    plain.add_special_tokens([NOISE, PAD, START, END, MARK, ANY, "<image>"])
    plain.add_tokens(TAGS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token=END)
    first, last = (json.dumps(for_chat(tokenizer, turn)) for turn in (FIRST_TURN, LAST_TURN))
    tokenizer.chat_template = (
        "{% for m in messages %}" + START + "{{ m.role }}\n{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ call.id }} {{ call.function.name }}{% endfor %}"
        "{% if loop.last and '" + PAD + "' not in m.content %}"
        "{{ " + first + " if tools and m.role != 'tool' else " + last + " }}{% endif %}"
        + END + "{% endfor %}"
        + START + "assistant{{ '\\n' }}"
    )  # fmt: skip
    return tokenizer


def for_chat(tokenizer, script):
    """The last message of a chat that is answered with the script."""
    spare = SPAN - len(tokenizer.encode(script + PAD + _TURN_END))
    assert spare >= 0, script
    return script + PAD * (spare + 1)


def for_completion(tokenizer, ids):
    """The ids of a prompt that is continued with these. It ends with a line end."""
    return [*ids, *tokenizer.encode(PAD) * (SPAN - len(ids) - 1), *tokenizer.encode("\n")]


def make_model(folder, **generation_config):
    import torch
    import transformers

    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    size = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **size,
        attention_bias=True,
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=1024,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.fill_(float("norm" in name))

    # A token's code lies in dimensions 0 to 61. Dimensions 62 and 63 are those of `ANY` and `NOISE`.
    codes = torch.zeros(len(tokenizer), 64)
    random = torch.randn(len(tokenizer), 62, generator=torch.Generator().manual_seed(0))
    codes[:, :62] = torch.nn.functional.normalize(random)
    readout = codes.clone()
    for name, dimension in ((ANY, 62), (NOISE, 63)):
        token = tokenizer.convert_tokens_to_ids(name)
        codes[token], readout[token] = torch.eye(64)[dimension], 0
        for at, letter in enumerate(string.ascii_lowercase):
            readout[tokenizer.convert_tokens_to_ids(letter), dimension] = 1 + at / 4000
    model.model.embed_tokens.weight[:, :64] = codes
    model.lm_head.weight[:, 64:] = 5 * readout

    attention = model.model.layers[0].self_attn
    angles = (SPAN - 1) / config.rope_parameters["rope_theta"] ** (torch.arange(32) / 32)
    attention.q_proj.bias[:64] = 200 * torch.cat([angles.cos(), -angles.sin()])
    attention.k_proj.bias[:32] = 1
    attention.k_proj.weight[31, 63] = 4  # The slowest rotation lets every position see `NOISE`.
    attention.v_proj.weight[:64, :64] = attention.o_proj.weight[64:, :64] = torch.eye(64)
    model.save_pretrained(folder)
    given = {"eos_token_id": tokenizer.eos_token_id} | generation_config
    Path(folder, "generation_config.json").write_text(json.dumps(given))
    return str(folder)
