"""Small random chat models with a real tokenizer and template, and chats for them."""

import json

import numpy as np

WORDS = [f"w{number}" for number in range(118)]
SPECIAL = ["<unk>", "<|start|>", "<|end|>", "user", "assistant", "system"]
END = SPECIAL.index("<|end|>")
TEMPLATE = (
    "{% for message in messages %}<|start|> {{ message.role }} {{ message.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|start|> assistant {% endif %}"
)
SIZES = {
    "vocab_size": 126,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 96,
    "initializer_range": 0.08,  # so that positions and windows bear on the logits
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": 0,
}


def save_tokenizer(folder, template=TEMPLATE):
    """Byte-level BPE, which every client reads. Each word is an added token, with the space after it."""
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *WORDS])}
    matching = {"single_word": False, "lstrip": False, "rstrip": True, "normalized": False}
    added = [
        {"id": number, "content": word, "special": word.startswith("<"), **matching}
        for word, number in vocabulary.items()
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "normalizer": None,
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary | {"?": 124, ".": 125}, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>", "bos_token": "<|start|>"}
    settings |= {"unk_token": "<unk>"} | ({"chat_template": template} if template else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_model(transformers, folder, family="Llama", **changes):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**SIZES | changes)).eval()
    rng = np.random.default_rng(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases, which start as ones or zeros
            weight.data += weight.new_tensor(rng.normal(0, 0.1, weight.shape))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def some_chats(count=64, with_replies=True):
    rng = np.random.default_rng(0)

    def message(role):
        return {"role": role, "content": " ".join(rng.choice(WORDS, rng.integers(4, 12)))}

    roles = ("user", "assistant") if with_replies else ("user",)
    return [[message(role) for role in roles] for _ in range(count)]


def save_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path
