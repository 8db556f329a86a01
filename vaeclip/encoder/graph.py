"""A tower's transformer blocks as one OpenVINO graph, with int8 products on request.

Int8 needs no calibration data. Each token is scaled by its own largest value, after a block-Hadamard rotation that
spreads outlier channels over their neighbours; the weights get the same rotation, so the product is unchanged. No
scale is shared between tokens, so a post's embedding does not depend on its batch.
"""

import math
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op
import scipy.linalg
import torch

ROTATION_WIDTH = 64
ACTIVATIONS = {
    "gelu": lambda x: op.gelu(x, "ERF"),
    "gelu_pytorch_tanh": lambda x: op.gelu(x, "TANH"),
    "quick_gelu": lambda x: op.swish(x, _constant(1.702)),
}


def block_graph(
    layers: Any, config: Any, shape: tuple[int, int], int8: bool, causal: bool, pooled: int | None
) -> ov.Model:
    """[batch, tokens, width] in and out. With `pooled`, the last block computes and returns that token alone."""
    x = source = op.parameter([*shape, config.hidden_size], np.float32)
    for number, layer in enumerate(layers, 1):
        token = pooled if number == len(layers) else None
        attended = _attention(x, layer, config.num_attention_heads, int8, causal, token)
        x = op.add(_select(x, token), attended)
        hidden = _linear(*_normalised(x, layer.layer_norm2, *_parameters(layer.mlp.fc1)), int8)
        x = op.add(x, _linear(ACTIVATIONS[config.hidden_act](hidden), *_parameters(layer.mlp.fc2), int8))
    return ov.Model([x], [source])


def _attention(x: Any, layer: Any, heads: int, int8: bool, causal: bool, token: int | None) -> Any:
    batch, tokens, width = x.output(0).shape
    size = width // heads
    attention = layer.self_attn
    (wq, bq), (wk, bk), (wv, bv), (wo, bo) = map(
        _parameters, (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    )
    # Attention averages the values, so their rotation folds into the weights on either side.
    rotation = _hadamard(size)
    weight = np.concatenate([wq, wk, _rotate(wv.T, rotation).T])
    bias = np.concatenate([bq, bk, _rotate(bv, rotation)])
    q, k, v = op.split(_linear(*_normalised(x, layer.layer_norm1, weight, bias), int8), 2, 3).outputs()
    q, k, v = (
        op.transpose(op.reshape(part, [batch, -1, heads, size], False), [0, 2, 1, 3])
        for part in (_select(q, token), k, v)
    )
    scores = op.multiply(op.matmul(q, k, False, True), _constant(size**-0.5))
    if causal:
        scores = op.add(scores, _constant(np.triu(np.full((1, 1, tokens, tokens), -1e30), 1)))
    mixed = op.transpose(op.matmul(op.softmax(scores, 3), v, False, False), [0, 2, 1, 3])
    return _linear(op.reshape(mixed, [batch, -1, width], False), _rotate(wo, rotation), bo, int8, rotate=False)


def _normalised(x: Any, norm: Any, weight: np.ndarray, bias: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """Layer norm ahead of a linear layer. Its shift moves into that layer's bias, and stays out of the int8 range."""
    gain, shift = _parameters(norm)
    return op.multiply(op.mvn(x, [2], True, norm.eps, "inside_sqrt"), _constant(gain)), weight, bias + weight @ shift


def _linear(x: Any, weight: np.ndarray, bias: np.ndarray, int8: bool, rotate: bool = True) -> Any:
    if not int8:
        return op.add(op.matmul(x, _constant(weight), False, True), _constant(bias))
    if rotate:
        rotation = _hadamard(weight.shape[1])
        weight = _rotate(weight, rotation)
        blocks = op.matmul(op.reshape(x, [-1, len(rotation)], False), _constant(rotation.T), False, True)
        x = op.reshape(blocks, list(x.output(0).shape), False)
    step = np.abs(weight).max(axis=1, keepdims=True).clip(1e-12) / 127
    whole_weight = op.convert(op.constant(np.round(weight / step).astype(np.int8)), np.float32)
    peak = op.maximum(
        op.maximum(op.reduce_max(x, [2], True), op.negative(op.reduce_min(x, [2], True))), _constant(1e-6)
    )
    low, high = _constant(-128 / 127), _constant(1)
    whole_x = op.fake_quantize(op.multiply(x, op.divide(_constant(1), peak)), low, high, low, high, 256)
    product = op.matmul(whole_x, op.multiply(whole_weight, _constant(step)), False, True)
    return op.add(op.multiply(product, peak), _constant(bias))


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
