"""Stand-ins for the slow parts of a transformers tower on a CPU."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino as ov
import torch
from filelock import FileLock
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from vaeclip import cache, hashing
from vaeclip.features import graph, probes


def graph_version() -> str:
    """Changes with anything but the weights that a compiled graph depends on."""
    source = [Path(str(module.__file__)).read_text("utf-8") for module in (graph, probes)]
    return hashing.digest(source, ov.__version__, sorted(torch.cpu.get_capabilities().items()))


class FusedBlocks(nn.Module):
    """Replaces a tower's `encoder`. Each calling thread runs on one core, and all share the weights."""

    def __init__(
        self,
        build: Callable[[graph.Arithmetic], ov.Model],
        *,
        name: str,
        int8: Callable[[], probes.Statistics] | None,
        bf16: bool,
        dot_products: bool,
        threads: int,
    ) -> None:
        """`name` stands for `build` in the cache. `int8` gives the statistics for an int8 graph, if one is wanted."""
        super().__init__()
        options = {
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "ENABLE_CPU_PINNING": False,  # several actors may share a machine
            "ENABLE_HYPER_THREADING": True,
        }
        digest = hashing.digest(name, bool(int8), bf16, dot_products, threads, graph_version())
        path = cache.folder("compiled") / f"{digest}.blob"
        core = ov.Core()
        with FileLock(f"{path}.lock"):
            if path.exists():
                self.compiled = core.import_model(path.read_bytes(), "CPU", options)
            else:
                model = build(graph.Arithmetic(int8() if int8 else None, dot_products))
                self.compiled = core.compile_model(model, "CPU", options)
                cache.remember(path, self.compiled.export_model().getbuffer())
        self.local = threading.local()

    def forward(self, inputs_embeds: torch.Tensor, *more_inputs: torch.Tensor, **_: Any) -> BaseModelOutput:
        if not hasattr(self.local, "request"):
            self.local.request = self.compiled.create_infer_request()
        inputs = [values.contiguous().numpy() for values in (inputs_embeds, *more_inputs)]
        hidden = self.local.request.infer(inputs, share_inputs=True)[0]
        return BaseModelOutput(last_hidden_state=torch.from_numpy(hidden))


class ProbeAttention(nn.Module):
    """SigLIP's attention pooling, made cheaper. It has one fixed query, so no token needs a key or a value."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        attention, heads = head.attention, head.attention.num_heads
        wq, wk, wv = attention.in_proj_weight.detach().chunk(3)
        bq, _, self.value_bias = attention.in_proj_bias.detach().chunk(3)  # the key's bias cancels in the softmax
        query = (wq @ head.probe.detach().flatten() + bq).view(heads, -1)
        self.keys = torch.einsum("hs,hsd->hd", query, wk.view(heads, query.shape[1], -1)) * query.shape[1] ** -0.5
        self.values = wv.view(heads, query.shape[1], -1)
        self.out = attention.out_proj

    def forward(self, probe: torch.Tensor, tokens: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor]:
        pooled = (self.keys @ tokens.mT).softmax(-1) @ tokens  # [B, heads, width]
        return (self.out(torch.einsum("bhd,hsd->bhs", pooled, self.values).flatten(1) + self.value_bias)[:, None],)
