"""A small, random Llama with a real tokenizer."""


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
