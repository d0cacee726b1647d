"""A tiny SigLIP model with random weights."""


def save_text_model(directory, words):
    """Save a model that knows `words`, and return it with its processor."""
    import tokenizers
    import torch
    import transformers

    common_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_config = common_config | {"vocab_size": 4, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text_config, vision_config=common_config | {"image_size": 32})
    )
    word_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(["?", *words])}, unk_token="?")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, pad_token="?", model_input_names=["input_ids"]
    )
    processor = transformers.SiglipProcessor(
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}), tokenizer
    )
    for component in (model, processor):
        component.save_pretrained(directory)
    return model, processor
