"""Tiny random models, a tokenizer for them, and naive transformers loops to compare with."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from latentfuse import Engine, compat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECIAL = ["<pad>", "<s>", "<|end|>", "<|turn|>"]
VOCABULARY = 272  # padded past the tokenizer's 260
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "qwen2": {"num_attention_heads": 6, "hidden_size": 96, "sliding_window": 4, "use_sliding_window": False},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {
        "mlp_only_layers": [0],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 8,
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {
        **HYBRID,
        "layer_types": ["full_attention", "linear_attention"],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 24,
    },
    "gemma3_text": {
        "head_dim": 32,
        "sliding_window": 6,
        "query_pre_attn_scalar": 20,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "smollm3": {"no_rope_layers": [0, 1]},
    "olmo2": {},
    "olmo3": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 9},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.11,
        "logits_scaling": 0.7,
    },
}
FAMILIES = {name: it for name, it in FAMILIES.items() if name in CONFIG_MAPPING}  # an old transformers lacks some


def config(family="llama", **changes):
    shape = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    ids = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    made = AutoConfig.for_model(family, **{**shape, **heads, **ids, **FAMILIES.get(family, {}), **changes})
    compat.adopt_rope_parameters(made)
    return made


def randomise(model, seed=0):
    """Weights large enough that attention, norms and biases all matter, and that greedy text does not just loop."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = parameter.data + 0.2 * noise
        elif "A_log" in name:  # states that last, so that a wrong one shows
            parameter.data = noise - 3
        else:
            parameter.data = noise * (0.1 if "embed" in name else 1.5 * parameter.shape[-1] ** -0.5)
    return model.eval().requires_grad_(False)


def model(family="llama", seed=0, **changes):
    return randomise(AutoModelForCausalLM.from_config(config(family, **changes)), seed)


def head_config(**changes):
    """A DFlash head's, for `model(num_hidden_layers=4)`."""
    own = {"target_layer_ids": [0, 2], "mask_token_id": 3}
    return config("qwen3", **{"block_size": 6, "num_target_layers": 4, "dflash_config": own, **changes})


def tokenizer(template=TEMPLATE):
    """A token a byte. It adds BOS, as its template does."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(SPECIAL)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def engine(source=None, **options):
    source = model() if source is None else source
    return Engine(source, **{"device": DEVICE, "kv_tokens": 4096, "tokenizer": tokenizer(), **options})


def ids(count, seed=0):
    return torch.randint(4, 260, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def vectors(*shape, seed=0):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def embed(reference, tokens):
    return reference.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long, device=reference.device))


def forward(reference, inputs):
    """transformers' logits and final hidden states for ids or vectors, with no cache."""
    inputs = inputs if isinstance(inputs, torch.Tensor) else embed(reference, inputs)
    hidden = compat.decoder(reference)(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
    return reference.get_output_embeddings()(hidden) / getattr(reference.config, "logits_scaling", 1), hidden


def greedy(reference, prompt, count, stop_ids=(2,)):
    inputs, tokens = prompt if isinstance(prompt, torch.Tensor) else embed(reference, prompt), []
    while len(tokens) < count and not (tokens and tokens[-1] in stop_ids):
        tokens.append(int(forward(reference, inputs)[0][-1].argmax()))
        inputs = torch.cat([inputs, embed(reference, tokens[-1:])])
    return tokens


def error(actual, expected):
    """Relative, in the 2-norm. NaN fails any comparison."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


class _FlatCosts:
    def __init__(self, seconds):
        self.seconds = seconds

    def record(self, rows, seconds):
        pass

    def __call__(self, rows):
        return self.seconds


def draft_freely(engine):
    """Make rows look free, as on a large model, so that whether drafts are tried does not depend on a clock."""
    speculator = engine.scheduler.speculator
    speculator.costs = _FlatCosts(1e3)
    if hasattr(speculator.drafter, "costs"):
        speculator.drafter.costs = _FlatCosts(1.0)
    return engine


def thinking_tokenizer():
    """With tokens for <think> and </think>, 260 and 261, and a template that opens a thought when asked to."""
    made = tokenizer(TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}")
    made.add_tokens(["<think>", "</think>"])
    return made
