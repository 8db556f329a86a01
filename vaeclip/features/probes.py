"""Built-in photos and texts: some to balance int8 on, and others to check a precision's fidelity on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import nn

from vaeclip.features.pixels import Inputs, Preprocessor
from vaeclip.features.windows import WindowTokenizer

Statistics = dict[nn.Module, tuple[np.ndarray, np.ndarray]]  # the mean and deviation of each input of a linear layer


@dataclass(frozen=True)
class Probes:
    photos: tuple[str, ...]  # those that scikit-image ships
    texts: tuple[str, ...]

    def inputs(self, preprocessor: Preprocessor, tokenizer: WindowTokenizer) -> dict[str, list[Inputs]]:
        import skimage.data

        return {
            "image": [preprocessor(Image.fromarray(getattr(skimage.data, name)())).inputs for name in self.photos],
            "text": [windows[0].inputs for windows in tokenizer(list(self.texts))],
        }


TO_CHECK = Probes(
    ("astronaut", "coffee", "chelsea", "rocket"),
    (
        "BREAKING: shark seen swimming on a flooded highway!!! #storm http://t.co/a1B2c3",
        "A brown dog runs across a snowy field.",
        "今天上午，市政府召开新闻发布会，介绍了地铁新线路的建设进展。",
        "La imagen muestra una protesta frente al parlamento en 2019.",
    ),
)
TO_BALANCE = Probes(
    ("logo", "colorwheel", "text", "clock", "brick", "moon", "immunohistochemistry", "microaneurysms"),
    (
        "Two children in red coats feed pigeons on a crowded square.",
        "RT @newsdesk: 14 hurt as the bridge gives way, police say. Please share before it is deleted! 😱 #urgent",
        "紧急通知：本周六起全市停水三天，请大家提前储水，并转发给身边的亲朋好友。气象台同时发布了暴雨橙色预警，山区道路可能出现塌方。",
        "Das Foto stammt nicht von 2021, sondern aus einem Spielfilm, wie eine Rückwärtssuche zeigt.",
        "На снимке видно, как спасатели разбирают завалы после землетрясения.",
        "wow",
    ),
)


@torch.inference_mode()
def input_statistics(blocks: nn.Module, run: Callable[[], object]) -> Statistics:
    """What the linear layers of `blocks` are given during `run`."""
    found: Statistics = {}

    def note(layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        deviation, mean = torch.std_mean(inputs[0].flatten(0, -2), dim=0)
        found[layer] = mean.numpy(), deviation.numpy()

    hooks = [layer.register_forward_pre_hook(note) for layer in blocks.modules() if isinstance(layer, nn.Linear)]
    run()
    for hook in hooks:
        hook.remove()
    return found
