"""Small random models of each family, saved as `transformers` and `timm` save real ones."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

TEXTS = [
    "Where is my card? I ordered it 12 days ago.",
    "The train leaves at 9:30, so pack the bags tonight!",
    "Grüße aus Köln — naïve café, 日本語 🙂",
    "two  spaces,\ttabs and\nlines, 3 times 1024",
    "yes",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.strip() }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}"
    "{{ '[INST] ' + message.content + ' [/INST]' }}{% else %}"
    "{{ ' ' + message.content + eos_token }}{% endif %}{% endfor %}"
)
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
DECODER = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2}
ENCODER = {**SIZES, "num_attention_heads": 4}
LONG = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
PATCHES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}

# By case: the model's type, its tokenizer, and its settings.
DECODERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": ("llama", "digits", {**DECODER, "tie_word_embeddings": True}),
    "llama3": ("llama", "digits", {**DECODER, "rope_parameters": LLAMA3, "rms_norm_eps": 0.1}),
    "llama-biased": (
        "llama",
        "digits",
        {
            **DECODER,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
        },
    ),
    "mistral": ("mistral", "pieces", {**DECODER, "head_dim": 32, "sliding_window": None}),
    "mistral-window": ("mistral", "pieces", {**DECODER, "sliding_window": 4, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", "qwen", {**DECODER, "rope_parameters": {"rope_type": "yarn", **LONG}}),
    "qwen2-window": ("qwen2", "qwen", {**DECODER, **WINDOW}),
    "qwen3": ("qwen3", "qwen", {**DECODER, "head_dim": 32}),
    "gpt2": ("gpt2", "bytes", GPT2),
    "gpt2-scaled": ("gpt2", "bytes", {**GPT2, "scale_attn_by_inverse_layer_idx": True}),
}
ENCODERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "bert": ("bert", "words", {**ENCODER, "layer_norm_eps": 0.1, "hidden_act": "relu"}),
    "distilbert": (
        "distilbert",
        "words",
        {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
    ),
    "roberta": ("roberta", "roberta", {**ENCODER, "type_vocab_size": 1}),
}
# By case: the model's type, its settings, and how its pictures are prepared.
PICTURES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "vit": (
        "vit",
        {**PATCHES, "image_size": 32, "intermediate_size": 48, "qkv_bias": False},
        {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
    ),
    "dinov2": (
        "dinov2",
        {**PATCHES, "image_size": 56, "use_swiglu_ffn": True},
        {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 40},
            "crop_size": {"height": 32, "width": 32},
        },
    ),
    "resnet": (
        "resnet",
        {**STAGES, "downsample_in_bottleneck": True, "hidden_act": "silu"},
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}},
    ),
    "resnet-basic": (
        "resnet",
        {**STAGES, "layer_type": "basic", "downsample_in_first_stage": True},
        {
            "image_processor_type": "ConvNextImageProcessor",
            "size": {"shortest_edge": 32},
            "resample": 2,
        },
    ),
}
CLASSES = ["no", "yes", "maybe"]


def make_tokenizer(style: str) -> Any:
    """Trained on `TEXTS`, in the style of one of the real ones."""
    marks = {"eos_token": "<|im_end|>", "bos_token": "<|im_start|>"}
    learner: trainers.Trainer
    if style == "words":
        marks = {f"{it}_token": f"[{it.upper()}]" for it in ["pad", "unk", "cls", "sep", "mask"]}
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        learner = trainers.WordPieceTrainer(vocab_size=150, special_tokens=list(marks.values()))
    elif style == "pieces":
        marks = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
        learner = trainers.BpeTrainer(vocab_size=352, special_tokens=[*marks.values(), *every_byte])
    else:
        tokenizer = Tokenizer(models.BPE())
        steps_before: dict[str, list[Any]] = {
            "digits": [splitters.Digits(individual_digits=True)],
            "qwen": [splitters.Split(Regex(QWEN_WORDS), "isolated")],
        }
        first = steps_before.get(style)
        last = splitters.ByteLevel(add_prefix_space=False, use_regex=style != "qwen")
        tokenizer.pre_tokenizer = splitters.Sequence([*first, last]) if first else last
        tokenizer.decoder = decoders.ByteLevel()
        if style == "roberta":
            marks = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
            tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        learner = trainers.BpeTrainer(
            vocab_size=320,
            special_tokens=list(marks.values()),
            initial_alphabet=splitters.ByteLevel.alphabet(),
        )
    tokenizer.train_from_iterator(TEXTS[:2], learner)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][: len(marks)]
    if style == "pieces":
        file["pre_tokenizer"]["split"] = False
    templates = {"digits": CHATML, "qwen": CHATML, "pieces": INSTRUCT}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(file)),
        chat_template=templates.get(style),
        **marks,
    )


def scramble(model: Any) -> Any:
    """Initial ones and zeros would hide a tensor that is read wrongly, or not at all."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().ndim > 1:
                tensor.normal_(0, 1.2 * tensor[0].numel() ** -0.5)
            elif tensor.is_floating_point():
                is_scale = name.endswith(("weight", "lambda1", "running_var"))
                tensor.uniform_(*((0.7, 1.3) if is_scale else (-0.2, 0.2)))
    return model


def save_text_model(case: str, folder: Path) -> None:
    """A decoder comes as BF16 in shards, and an encoder with a head for `CLASSES`."""
    model_type, style, settings = {**DECODERS, **ENCODERS}[case]
    tokenizer = make_tokenizer(style)
    ids = {f"{it}_token_id": getattr(tokenizer, f"{it}_token_id") for it in ["bos", "eos", "pad"]}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer) + 3, max_position_embeddings=128, **ids, **settings
    )
    if case in DECODERS:
        model = scramble(transformers.AutoModelForCausalLM.from_config(config)).bfloat16()
    else:
        config.id2label = dict(enumerate(CLASSES))
        model = scramble(transformers.AutoModelForSequenceClassification.from_config(config))
    model.save_pretrained(folder, max_shard_size="100KB")
    tokenizer.save_pretrained(folder)


def save_picture_model(case: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    scaling = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    if case == "timm":
        sizes: dict[str, Any] = {"layers": [1, 2, 1, 1], "channels": [4, 8, 8, 8]}
        model = scramble(timm.create_model("resnet50", num_classes=len(CLASSES), **sizes))
        save_file(model.state_dict(), folder / "model.safetensors")
        framing = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.8}
        config = {
            "architecture": "resnet50",
            "num_classes": len(CLASSES),
            "label_names": CLASSES,
            "model_args": sizes,
            "pretrained_cfg": {**framing, **scaling},
        }
        (folder / "config.json").write_text(json.dumps(config))
        return
    model_type, settings, preparation = PICTURES[case]
    labels = dict(enumerate(CLASSES))
    config = transformers.AutoConfig.for_model(model_type, id2label=labels, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    scramble(model).save_pretrained(folder)
    preparation = {**preparation, **{f"image_{key}": value for key, value in scaling.items()}}
    (folder / "preprocessor_config.json").write_text(json.dumps(preparation))


def save(case: str, folder: Path) -> None:
    torch.manual_seed(0)
    is_text = case in DECODERS or case in ENCODERS
    (save_text_model if is_text else save_picture_model)(case, folder)
