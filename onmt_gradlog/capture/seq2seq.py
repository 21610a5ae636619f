"""Where the states of an OpenNMT model can be seen. Parts are known by what they hold, so that
a fork's subclasses work too."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .layout import Layout, Recurrent, Signal, Site
from ..opennmt import release

GROUPS = ("encoder", "decoder", "generator", "encoder.rnn", "decoder.rnn")


def is_language_model(model: Any) -> bool:
    return getattr(model, "encoder", None) is None


def describe(model: Any) -> Layout:
    layout = Layout()
    if not is_language_model(model):
        _add_encoder(layout, model.encoder)
    _add_decoder(layout, model.decoder)
    return layout


def neighbours_matter(model: Any, loss: Any) -> bool:
    """Whether padding, or the other sentences of a batch, can change a sentence's result."""
    encoder = getattr(model, "encoder", None)
    masks_padding = encoder is None or hasattr(encoder, "rnn") or hasattr(encoder, "transformer")
    return bool(
        not masks_padding
        or hasattr(model.decoder, "conv_layers")
        or copies(model)
        or getattr(loss, "lambda_coverage", 0)
        or (getattr(encoder, "use_bridge", False) and release.BRIDGE_MIXES_SENTENCES)
    )


def copies(model: Any) -> bool:
    return hasattr(model.generator, "linear_copy")


def _add_encoder(layout: Layout, encoder: Any) -> None:
    output = Site(encoder, lambda _, out: release.encoder_output(out), release.batch_first)
    if _is_fused(getattr(encoder, "rnn", None)):
        layout.recurrent.append(Recurrent("encoder", encoder.rnn))
    elif hasattr(encoder, "transformer"):
        _add_layers(
            layout, "encoder", (Site(layer, _first_output) for layer in encoder.transformer)
        )
    elif hasattr(encoder, "cnn"):
        # The residual sum is made outside the layer, so its result is the next layer's input.
        sites = [Site(layer, _first_input, _from_image) for layer in encoder.cnn.layers[1:]]
        top = Site(encoder.cnn, _first_output, _from_image)
        _add_layers(layout, "encoder", [*sites, top])
        output = top
    else:
        layout.gaps.append(
            f"{_kind(encoder)} gives encoder.output only: no per-layer states or encoder.final"
        )
    layout.signals.append(Signal("encoder.output", output))


def _add_decoder(layout: Layout, decoder: Any) -> None:
    output = Site(decoder, _first_output, release.batch_first)
    attention = None
    if hasattr(decoder, "rnn"):
        cells = getattr(decoder.rnn, "layers", [])
        input_feed = len(cells) > 0 and all(isinstance(c, nn.LSTMCell | nn.GRUCell) for c in cells)
        if input_feed or _is_fused(decoder.rnn):
            layout.recurrent.append(Recurrent("decoder", list(cells) or decoder.rnn))
        else:
            layout.gaps.append(f"{_kind(decoder)} gives no per-layer states")
        if getattr(decoder, "attentional", False):
            dims = (0, 1) if release.attention_is_time_first(input_feed) else (0, 0)
            attention = Site(decoder, lambda _, out: out[1]["std"], lambda a: a.transpose(*dims))
    elif hasattr(decoder, "transformer_layers"):
        layers = decoder.transformer_layers
        _add_layers(layout, "decoder", (Site(layer, _first_output) for layer in layers))
        # The decoder returns head 0 alone; the softmax sees them all, and before dropout.
        if softmax := getattr(getattr(layers[-1], "context_attn", None), "softmax", None):
            attention = Site(softmax, _first_output, lambda heads: heads.mean(dim=1))
    elif hasattr(decoder, "conv_layers"):
        above = [Site(layer, _first_input, _from_image) for layer in decoder.conv_layers[1:]]
        for number, (site, attn) in enumerate(
            zip([*above, output], decoder.attn_layers, strict=True)
        ):
            # No module sees the whole gradient of h. But h = (x + (context + conv) s) s, with
            # s² = 1/2 and no other use of the context, so dh is twice the context's gradient.
            context = Site(attn, _first_output, lambda gradient: 2 * _from_image(gradient))
            layout.signals.append(Signal(f"decoder.l{number}.h", site))
            layout.signals.append(Signal(f"decoder.l{number}.dh", context))
        attention = Site(decoder.attn_layers[-1], lambda _, out: out[1])
    else:
        layout.gaps.append(f"{_kind(decoder)} gives decoder.output only")
    layout.signals.append(Signal("decoder.output", output))
    if attention:
        layout.signals.append(Signal("attention", attention))


def _add_layers(layout: Layout, side: str, sites: Iterable[Site]) -> None:
    for number, site in enumerate(sites):
        layout.signals += [Signal(f"{side}.l{number}.{signal}", site) for signal in ("h", "dh")]


def _is_fused(rnn: Any) -> bool:
    """Exactly torch's own: a subclass, or a projection, changes what a layer computes."""
    return type(rnn) in (nn.LSTM, nn.GRU) and not rnn.proj_size


def _kind(part: Any) -> str:
    return type(getattr(part, "rnn", part)).__name__


def _first_input(args: tuple[Any, ...], output: Any) -> Tensor:
    return args[0]


def _first_output(args: tuple[Any, ...], output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _from_image(tensor: Tensor) -> Tensor:
    return tensor.squeeze(3).transpose(1, 2)  # (batch, units, time, 1) to (batch, time, units)
