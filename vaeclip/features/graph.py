"""A tower's transformer blocks as one OpenVINO graph, with int8 products on request.

Three exact rewrites prepare a linear layer for int8. Its inputs lose their usual mean, which moves into the bias. Each
channel is scaled so that inputs and weights share its range. And a block-Hadamard rotation of both spreads what
outliers remain over their neighbours. Each token is then scaled by its own largest value, so nothing is clipped, and a
post's embedding does not depend on its batch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as op
import scipy.linalg
import torch

from vaeclip.features.probes import Statistics

ROTATION_WIDTH = 64
MASKED = -1e30  # added to an attention score, it hides that token
ACTIVATIONS = {
    "gelu": lambda x: op.gelu(x, "ERF"),
    "gelu_pytorch_tanh": lambda x: op.gelu(x, "TANH"),
    "quick_gelu": lambda x: op.swish(x, _constant(1.702)),
}
# A minimax fit of the normal distribution function, less a half, by odd powers of x / 4. It reaches a half at x = 4.
_GELU_END = 4.0
_GELU_POWERS = (1.5908543, -4.1341919, 9.0303792, -13.5082420, 12.8279527, -6.8817274, 1.5749751)


class _Layer(NamedTuple):
    """A linear layer, to be applied to `gain * x + shift`."""

    weight: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    shift: np.ndarray


Inputs = Callable[[_Layer], Any]  # gives the input of a layer, scaled for it


class Arithmetic(NamedTuple):
    statistics: Statistics | None  # with these, the products are in int8
    dot_products: bool  # whether the CPU has them for int8

    def linear(self, x: Any, weight: np.ndarray, bias: np.ndarray, rotate: bool = True) -> Any:
        if self.statistics is None:
            return op.add(op.matmul(x, _constant(weight), False, True), _constant(bias))
        return _int8_linear(x, weight, bias, self.dot_products, rotate)


def clip_graph(
    layers: Any, config: Any, arithmetic: Arithmetic, *, shape: tuple[int, int], causal: bool, pooled: int | None
) -> ov.Model:
    """Blocks that normalise their inputs, with [batch, tokens, width] in and out.

    With `pooled`, the last block computes and returns that token alone.
    """
    x = source = op.parameter([*shape, config.hidden_size], np.float32)
    mask = _constant(np.triu(np.full((1, 1, shape[1], shape[1]), MASKED), 1)) if causal else None
    for number, layer in enumerate(layers, 1):
        token = pooled if number == len(layers) else None
        own = layer.self_attn
        projections = (own.q_proj, own.k_proj, own.v_proj, own.out_proj)
        attended = _attention(partial(_normalised, x, layer.layer_norm1), projections, config, arithmetic, mask, token)
        x = op.add(_select(x, token), attended)
        x = op.add(
            x, _mlp(partial(_normalised, x, layer.layer_norm2), layer.mlp.fc1, layer.mlp.fc2, config, arithmetic)
        )
    return ov.Model([x], [source])


def bert_graph(
    layers: Any, config: Any, arithmetic: Arithmetic, *, shape: tuple[int, int], style_block: int
) -> ov.Model:
    """Blocks that normalise their outputs. A row may hold several texts, which a mask keeps from seeing each other.

    It takes [batch, tokens, width] and a [batch, 1, tokens, tokens] mask to add to the attention scores. It gives
    [batch, tokens, 2 * width]: each token after the last block, and after `style_block`.
    """
    x = source = op.parameter([*shape, config.hidden_size], np.float32)
    mask = op.parameter([shape[0], 1, shape[1], shape[1]], np.float32)
    outputs = []
    for layer in layers:
        own, mixing = layer.attention.self, layer.attention.output
        projections = (own.query, own.key, own.value, mixing.dense)
        attended = _attention(partial(_scaled, x), projections, config, arithmetic, mask)
        x = _normalised(op.add(x, attended), mixing.LayerNorm)
        changes = _mlp(partial(_scaled, x), layer.intermediate.dense, layer.output.dense, config, arithmetic)
        x = _normalised(op.add(x, changes), layer.output.LayerNorm)
        outputs.append(x)
    return ov.Model([op.concat([outputs[-1], outputs[style_block - 1]], 2)], [source, mask])


def polynomial_gelu(x: Any) -> Any:
    """Within 0.001 of both forms of GELU, and several times as fast."""
    near = op.clamp(x, -_GELU_END, _GELU_END)
    square = op.multiply(near, near)
    *lower, total = (_constant(factor / _GELU_END ** (2 * n + 1)) for n, factor in enumerate(_GELU_POWERS))
    for factor in reversed(lower):
        total = op.add(op.multiply(square, total), factor)
    return op.multiply(x, op.add(op.multiply(near, total), _constant(0.5)))


def _balanced(statistics: Statistics | None, *layers: torch.nn.Linear) -> _Layer:
    """Join layers that share an input, and scale each channel so that inputs and weights have a like range in it."""
    weight, bias = map(np.concatenate, zip(*map(_parameters, layers)))
    if statistics is None:
        return _Layer(weight, bias, np.ones_like(weight[0]), np.zeros_like(weight[0]))
    mean, deviation = statistics[layers[0]]
    # A channel that was small on the probes may be large on some post, so both sizes get a floor.
    weight_norm, deviation = (each + 0.05 * each.mean() + 1e-12 for each in (np.linalg.norm(weight, axis=0), deviation))
    gain = np.sqrt(weight_norm / deviation)
    gain /= np.median(gain)
    return _Layer(weight / gain, bias + weight @ mean, gain, -mean * gain)


def _mlp(inputs: Inputs, first: torch.nn.Linear, second: torch.nn.Linear, config: Any, arithmetic: Arithmetic) -> Any:
    up, down = _balanced(arithmetic.statistics, first), _balanced(arithmetic.statistics, second)
    hidden = arithmetic.linear(inputs(up), up.weight, up.bias)
    if arithmetic.statistics is None:
        return arithmetic.linear(ACTIVATIONS[config.hidden_act](hidden), down.weight, down.bias)
    activation = polynomial_gelu if config.hidden_act.startswith("gelu") else ACTIVATIONS[config.hidden_act]
    return arithmetic.linear(_scaled(activation(hidden), down), down.weight, down.bias)


def _attention(
    inputs: Inputs,
    projections: Sequence[torch.nn.Linear],
    config: Any,
    arithmetic: Arithmetic,
    mask: Any = None,
    token: int | None = None,
) -> Any:
    """`projections` give the queries, the keys, the values and the output."""
    heads, linear = config.num_attention_heads, arithmetic.linear
    size = config.hidden_size // heads
    inner, outer = _balanced(arithmetic.statistics, *projections[:3]), _balanced(arithmetic.statistics, projections[3])
    (wq, wk, wv), (bq, bk, bv) = np.split(inner.weight, 3), np.split(inner.bias, 3)
    # Attention averages the values, so their gain, shift and rotation fold into the weights on either side.
    rotation = _hadamard(size)
    weight = np.concatenate([wq * size**-0.5, wk, _rotate(wv.T * outer.gain, rotation).T])
    bias = np.concatenate([bq * size**-0.5, bk, _rotate(bv * outer.gain + outer.shift, rotation)])
    q, k, v = op.split(linear(inputs(inner), weight, bias), 2, 3).outputs()
    # In a new shape, 0 keeps the size that the axis has.
    q, k, v = (op.transpose(op.reshape(x, [0, 0, heads, size], True), [0, 2, 1, 3]) for x in (_select(q, token), k, v))
    scores = op.matmul(q, k, False, True)
    if mask is not None:
        scores = op.add(scores, mask)
    mixed = op.transpose(op.matmul(op.softmax(scores, 3), v, False, False), [0, 2, 1, 3])
    mixed = op.reshape(mixed, [0, 0, heads * size], True)
    return linear(mixed, _rotate(outer.weight, rotation), outer.bias, rotate=False)


def _normalised(x: Any, norm: Any, layer: _Layer | None = None) -> Any:
    """Layer norm. With `layer`, it is scaled as that layer's input."""
    gain, shift = _parameters(norm)
    if layer:
        gain, shift = gain * layer.gain, shift * layer.gain + layer.shift
    return _affine(op.mvn(x, [2], True, norm.eps, "inside_sqrt"), gain, shift)


def _scaled(x: Any, layer: _Layer) -> Any:
    return _affine(x, layer.gain, layer.shift)


def _affine(x: Any, gain: np.ndarray, shift: np.ndarray) -> Any:
    return op.add(op.multiply(x, _constant(gain)), _constant(shift))


def _int8_linear(x: Any, weight: np.ndarray, bias: np.ndarray, dot_products: bool, rotate: bool = True) -> Any:
    if rotate:
        rotation = _hadamard(weight.shape[1])
        weight = _rotate(weight, rotation)
        blocks = op.matmul(op.reshape(x, [-1, len(rotation)], False), _constant(rotation.T), False, True)
        x = op.reshape(blocks, list(x.shape), False)
    peak = op.maximum(
        op.maximum(op.reduce_max(x, [2], True), op.negative(op.reduce_min(x, [2], True))), _constant(1e-6)
    )
    product = (_by_dot_products if dot_products else _by_pairs)(op.multiply(x, op.divide(_constant(1), peak)), weight)
    # OpenVINO keeps a value in fp32 if it reaches the output without passing a matrix product. Through `peak`, that
    # would apply to this layer's whole input. Multiplying `peak` by a 1 x 1 matrix prevents it.
    return op.add(op.multiply(product, op.matmul(peak, _constant([[1]]), False, True)), _constant(bias))


def _by_dot_products(x: Any, weight: np.ndarray) -> Any:
    return op.matmul(
        _quantised_inputs(x), _quantised_weights(weight, np.abs(weight).max(1, keepdims=True)), False, True
    )


def _by_pairs(x: Any, weight: np.ndarray) -> Any:
    """Plain AVX2 adds two neighbouring products in 16 bits, so neighbouring weights must fit a byte together.

    OpenVINO has a fast kernel for this only as a convolution.
    """
    width = weight.shape[1]
    pairs = np.add.reduceat(weight, np.arange(0, width, 2), axis=1)
    largest = np.abs(np.hstack([weight, pairs])).max(1, keepdims=True)
    as_image = op.transpose(op.reshape(x, [1, 1, -1, width], False), [0, 3, 1, 2])
    kernel = _quantised_weights(weight[..., None, None], largest[..., None, None])
    product = op.convolution(_quantised_inputs(as_image), kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    return op.reshape(op.transpose(product, [0, 2, 3, 1]), [*list(x.shape)[:2], len(weight)], False)


def _quantised_inputs(x: Any) -> Any:
    low, high = _constant(-128 / 127), _constant(1)
    return op.fake_quantize(x, low, high, low, high, 256)


def _quantised_weights(weight: np.ndarray, largest: np.ndarray) -> Any:
    step = largest.clip(1e-12) / 127
    return op.multiply(op.convert(op.constant(np.round(weight / step).astype(np.int8)), np.float32), _constant(step))


def _hadamard(width: int) -> np.ndarray:
    """An orthogonal matrix, with seeded signs, whose size divides `width`."""
    size = math.gcd(width, ROTATION_WIDTH)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (scipy.linalg.hadamard(size) * signs / size**0.5).astype(np.float32)


def _rotate(values: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    return (values.reshape(-1, len(rotation)) @ rotation).reshape(values.shape)


def _select(x: Any, token: int | None) -> Any:
    return x if token is None else op.gather(x, [token], 1)


def _parameters(module: torch.nn.Linear | torch.nn.LayerNorm) -> tuple[np.ndarray, np.ndarray]:
    return module.weight.detach().numpy(), module.bias.detach().numpy()


def _constant(value: Any) -> Any:
    return op.constant(np.array(value, dtype=np.float32, order="C"))
