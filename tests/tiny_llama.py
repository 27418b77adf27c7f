"""A small, random Llama with a real tokenizer."""

A, B = 1, 2


def sentencepiece_tokenizer():
    """It has the words `A` and `B`, and drops a text's leading space as Llama 2's and Mistral's do."""
    import tokenizers
    import transformers

    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "▁a": A, "▁b": B}, "<unk>"))
    pieces.pre_tokenizer, pieces.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)


def save_byte_tokenizer(folder):
    """Token i is byte i, and token 2 ends a text."""
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    plain = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: byte for byte, letter in letters.items()}, [])
    )
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token=letters[2]).save_pretrained(folder)


def make_model(folder, layers, context):
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Retrained to a small vocabulary, it loads and samples in a fraction of the time.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    tokenizer = tokenizer.train_new_from_iterator(["Once upon a time there was a model."], 300)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=context,
        initializer_range=0.3,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder
