"""A transformers model on the fastest path that this hardware runs faithfully. Both encoders are built on it."""

import copy
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers

from vaeclip import cache, hashing
from vaeclip.errors import VaeclipError
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.pixels import Inputs

# Cosine to fp32 that a reduced precision must keep on the probes: in the mean, and at worst.
FIDELITY_MEAN, FIDELITY_WORST = 0.998, 0.99
_GPU_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def load_pretrained(checkpoint: Checkpoint, unused: Collection[str], remedy: str) -> Any:
    """transformers fills whatever a checkpoint lacks with random numbers. Only weights that are `unused` may lack."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModel.from_pretrained(
        checkpoint.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith(tuple(unused))):
        raise VaeclipError(
            f"The encoder {checkpoint.name} is missing {len(missing):,} weights, such as {missing[0]}. {remedy}"
        )
    return model.eval()


def copy_sharing_weights(model: Any) -> Any:
    """A second set of modules over the same weights, to rearrange freely."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def stack(items: list[Inputs]) -> Inputs:
    return {name: torch.stack([item[name] for item in items]) for name in items[0]}


def cpu_precisions(cpu: dict[str, Any]) -> list[str]:
    """What a CPU runs fast, fastest first."""
    is_fast = {"int8": cpu.get("avx2"), "bf16": cpu.get("avx512_bf16") or cpu.get("amx_bf16"), "fp32": True}
    return [precision for precision, fast in is_fast.items() if fast]


def has_bf16() -> bool:
    return "bf16" in cpu_precisions(dict(torch.cpu.get_capabilities()))


def has_dot_products() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni", "amx_int8")))


class FastModel:
    """`reference` is the model in fp32, and `model` is the same in the chosen precision."""

    def __init__(self, checkpoint: Checkpoint, precision: str, device: str, threads: int) -> None:
        self.checkpoint, self.device, self.threads = checkpoint, device, threads
        self.reference = self._load()
        # On a GPU, one thread stacks and copies the next batch while the other's runs.
        self.pool = ThreadPoolExecutor(
            threads if device == "cpu" else 2, initializer=torch.set_num_threads, initargs=(1,)
        )
        self.gpu_lock = threading.Lock()
        possible = list(_GPU_TYPES) if device == "cuda" else cpu_precisions(dict(torch.cpu.get_capabilities()))
        if precision not in ("auto", *possible):
            raise VaeclipError(f"This {device} cannot run --precision {precision}. Choose auto or one of {possible}.")
        self.precision = self._choose(possible) if precision == "auto" else self._use(precision)

    def __call__(self, items: list[Inputs]) -> np.ndarray:
        """The unit vectors of each item."""
        raise NotImplementedError

    def _load(self) -> Any:
        raise NotImplementedError

    def _forward(self, model: Any, batch: Inputs) -> torch.Tensor:
        raise NotImplementedError

    def _probes(self) -> list[list[Inputs]]:
        """The items that fidelity is checked on, with one list for each kind of input."""
        raise NotImplementedError

    def _on_cpu(self, precision: str) -> Any:
        raise NotImplementedError

    def _on_gpu(self, dtype: torch.dtype) -> Any:
        return copy.deepcopy(self.reference).to("cuda", dtype)

    def _run_batches(self, batches: list[list[Inputs]]) -> np.ndarray:
        vectors = np.concatenate(list(self.pool.map(self._run, batches)))
        if not np.isfinite(vectors).all():
            raise FloatingPointError("The encoder gave values that are not finite. Try --precision fp32.")
        return vectors

    @torch.inference_mode()
    def _run(self, items: list[Inputs]) -> np.ndarray:
        batch = stack(items)
        if self.device == "cpu":
            return self._forward(self.model, batch).numpy()
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = {name: values.pin_memory().to("cuda", non_blocking=True) for name, values in batch.items()}
            with self.gpu_lock:
                vectors = self._forward(self.model, batch)
            return vectors.cpu().numpy()

    def _choose(self, possible: list[str]) -> str:
        """The first precision that is faithful on the probes. The answer is kept for these weights and hardware."""
        if self.device == "cpu":
            from vaeclip.features.fused import graph_version

            hardware = graph_version()
        else:
            hardware = torch.cuda.get_device_name()
        memo = cache.folder("precision") / hashing.digest(self.checkpoint.weights, hardware, torch.__version__)
        if memo.exists():
            return self._use(memo.read_text())
        probes = self._probes()
        with torch.inference_mode():
            exact = [torch.cat([self._forward(self.reference, stack([item])) for item in items]) for items in probes]
        for precision in possible:
            self._use(precision)
            try:
                cosines = [(self(items) * wanted.numpy()).sum(-1) for items, wanted in zip(probes, exact)]
            except FloatingPointError:
                continue
            if all(cosine.mean(0).min() >= FIDELITY_MEAN and cosine.min() >= FIDELITY_WORST for cosine in cosines):
                break
        cache.remember(memo, precision.encode())
        return precision

    def _use(self, precision: str) -> str:
        self.model = self._on_cpu(precision) if self.device == "cpu" else self._on_gpu(_GPU_TYPES[precision])
        return precision
