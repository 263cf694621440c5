"""Tiny random encoders and their tokenizer, built with no download."""

import random
import string

import torch
import transformers

MAX_LEN = 32
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
_VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def tokenizer(**arguments):
    """Each letter is a token."""
    vocab = {token: index for index, token in enumerate(_VOCABULARY)}
    return transformers.BertTokenizer(vocab=vocab, **{"model_max_length": MAX_LEN} | arguments)


def model(auto=transformers.AutoModel, family="bert", **config):
    usual = {"vocab_size": len(_VOCABULARY), "max_position_embeddings": 64, "pad_token_id": 0, "initializer_range": 0.3}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto.from_config(transformers.AutoConfig.for_model(family, **_SHAPE | usual | config)).eval()


def classifier(family="bert", **config):
    return model(transformers.AutoModelForSequenceClassification, family, **config)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def texts(count, longest=2 * MAX_LEN, seed=0):
    """About half are too long for the model."""
    rng = random.Random(seed)
    return ["x" + "".join(rng.choices("abcdeFG  ", k=rng.randrange(longest))) for _ in range(count)]
