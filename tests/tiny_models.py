"""Tiny random language models and a tokenizer for them, built with no download."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WINDOW = 24
MAX_LEN = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_CORPUS = "the quick brown fox jumps over the lazy dog, and then the answer is yes or no: true, false, name, age"

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LEN,
    "initializer_range": 0.2,  # wide enough that the output depends on the whole context
    "tie_word_embeddings": False,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
PAGED = {
    "llama": _DECODER,
    "qwen2": _DECODER | _MIXED | {"use_sliding_window": True},
    "qwen3": _DECODER | {"head_dim": 24},
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _DECODER | _MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 5.0},
    "gemma3_text": _DECODER | _MIXED | {"head_dim": 20},
    "phi3": _DECODER | {"sliding_window": WINDOW, "original_max_position_embeddings": MAX_LEN},
    "gpt2": {"n_embd": 60, "n_layer": 2, "n_head": 3, "n_positions": MAX_LEN, "initializer_range": 0.2},
}
UNPAGED = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    | {"initializer_factor": 3.0},
    "mamba": {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 2, "initializer_range": 0.5},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
}


@functools.cache
def tiny_tokenizer():
    """Byte-level, so a character can span tokens. It adds a BOS, and so does its chat template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=304,
        special_tokens=["<pad>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(family="llama", seed=0, **config):
    """The same weights for the same arguments, in fp32, with the eager attention that defines the family."""
    tokens = {"vocab_size": len(tiny_tokenizer()), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **tokens | (PAGED | UNPAGED).get(family, _DECODER) | config)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return auto.from_config(config, attn_implementation="eager").eval()


def load_tiny(family="llama", **config):
    """For an engine's `model` argument, as it is or in a `functools.partial`."""
    return tiny_model(family, **config), tiny_tokenizer()


def save_tiny(folder, family="llama", **config):
    for part in load_tiny(family, **config):
        part.save_pretrained(folder)
    return str(folder)


def save_tiny_adapter(folder, model, seed=1, **config):
    """Save a random LoRA for the model, which it changes in place, and return the model with it applied."""
    import peft

    config = peft.LoraConfig(**{"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted.eval()


def greedy(model, prompt, max_tokens, **options):
    """The tokens that `generate` gives for this prompt alone."""
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **options
    )
    return out[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@torch.inference_mode()
def logprob(model, prompt, ending):
    """The summed log-probability of the ending, from a plain forward pass."""
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([ending])).logits[0]
    else:
        logits = model(input_ids=torch.tensor([prompt + ending], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(ending)), ending].sum().item()
