"""The layer that each parameter belongs to, from its name alone, so that old runs have them too."""

import re

_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+(?=.*\.)")
_FUSED = r"(?:weight|bias)_(?:ih|hh|hr)_l(\d+)(?:_reverse)?"
_STACKS = r"(?:rnn\.layers|transformer|transformer_layers|cnn\.layers|conv_layers|attn_layers)"

# The first pattern that matches the start of a name gives its layer.
_TRANSLATION_MODEL = (
    (r"src_emb\.", "encoder.embeddings"),
    (r"tgt_emb\.", "decoder.embeddings"),
    (rf"(encoder|decoder)\.rnn\.{_FUSED}", r"\1.l\2"),
    (rf"(encoder|decoder)\.{_STACKS}\.(\d+)\.", r"\1.l\2"),
    (r"decoder\.(attn|copy_attn)\.", "decoder.attention"),
    (r"((encoder|decoder)\.\w+)\.", r"\1"),
    (r"(\w+)\.", r"\1"),
)
_ANY_MODEL = (
    (rf"(.+)\.{_FUSED}$", r"\1.l\2"),
    (rf"{_FUSED}$", r"model.l\1"),
    (r"(\d+|.*?\.\d+)\.", r"\1"),  # One item of a list of blocks.
    (r"(.+)\.", r"\1"),
)


def without_wrappers(name: str) -> str:
    """Without what `torch.compile` and data parallelism put before it."""
    return re.sub(r"^((module|_orig_mod)\.)+", "", name)


def layer_of(parameter: str, is_translation_model: bool) -> str:
    name = _WRAPPERS.sub("", parameter)
    for pattern, layer in _TRANSLATION_MODEL if is_translation_model else _ANY_MODEL:
        if match := re.match(pattern, name):
            return match.expand(layer)
    return "model"
