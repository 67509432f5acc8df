"""Tiny language models with random weights, which `transformers` itself makes and saves."""

import importlib.util
import io

from support.namespaces import require

TEXTS = ["lost my card", "the atm took my cash", "what is the fee", "a stolen card, and 20 in cash"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"

# Grouped-query attention: four heads of queries share two of keys and values.
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
_FAMILIES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "llama": _SIZES | {"tie_word_embeddings": False},
    "qwen2": _SIZES | {"tie_word_embeddings": True},
    "qwen3": _SIZES | {"head_dim": 4},
    "mistral": _SIZES | {"head_dim": 6, "sliding_window": 64},
    "gemma": _SIZES | {"head_dim": 4, "num_key_value_heads": 1, "rms_norm_eps": 1e-6},
    "gemma2": _SIZES | {"head_dim": 4, "num_key_value_heads": 1, "rms_norm_eps": 1e-6},
    "gemma3_text": _SIZES | {"head_dim": 6, "query_pre_attn_scalar": 6, "rms_norm_eps": 1e-6},
}
_BYTE_LEVEL_MARKS = {
    "gpt2": ["<|endoftext|>"],
    "llama": ["<|begin_of_text|>", "<|eot_id|>", "<|end_of_text|>"],
    "qwen2": ["<|endoftext|>"],
    "qwen3": ["<|endoftext|>", "<|im_end|>"],
}


def libraries():
    """`torch`, `transformers` and `peft`."""
    require(importlib.util.find_spec("peft"), 'needs PEFT (pip install ".[dev-torch]")')
    import peft
    import torch
    import transformers

    return torch, transformers, peft


def saved(family, folder):
    """Fills `folder` as a model on the Hub is: weights of 16 bits, a tokenizer and a template."""
    torch, transformers, _ = libraries()
    folder.mkdir(parents=True)
    tokenizer = (_byte_level if family in _BYTE_LEVEL_MARKS else _sentencepiece)(family, folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    marks = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), **marks, **_FAMILIES[family]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # Or biases and norms would all be alike.
            weight += 0.2 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _byte_level(family, folder):
    import tokenizers
    import transformers

    marks = _BYTE_LEVEL_MARKS[family]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, 270, special_tokens=marks, show_progress=False)
    if family == "llama":
        start = [(marks[0], 0)]
        trained.post_processor = tokenizers.processors.TemplateProcessing(
            f"{marks[0]} $A", special_tokens=start
        )
    trained.save_model(str(folder))
    trained.save(path := str(folder / "tokenizer.json"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=path, bos_token=marks[0], eos_token=marks[-1]
    )


def _sentencepiece(family, folder):
    import sentencepiece
    import transformers

    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity"}
    if family != "mistral":
        options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "add_dummy_prefix": False}
        options |= {"bos_piece": "<bos>", "eos_piece": "<eos>"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=(proto := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    kind = transformers.LlamaTokenizer if family == "mistral" else transformers.GemmaTokenizer
    return kind.from_pretrained(folder, add_bos_token=True)
