"""Both towers of a checkpoint, on the fastest path that this hardware runs faithfully."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import normalize

from vaeclip import cache, hashing
from vaeclip.errors import VaeclipError
from vaeclip.features import probes
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.pixels import Inputs, Preprocessor
from vaeclip.features.windows import WindowTokenizer

# Cosine to fp32 that a reduced precision must keep on the probes: in the mean, and at worst.
FIDELITY_MEAN, FIDELITY_WORST = 0.998, 0.99
# Batches are padded to these sizes. On a CPU, larger ones are no faster.
_BATCH = {"cpu": {"image": 4, "text": 8}, "cuda": {"image": 128, "text": 256}}


def load_model(checkpoint: Checkpoint) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModel.from_pretrained(
        checkpoint.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    # transformers fills whatever a checkpoint lacks with random numbers. The scale of the logits is in no embedding.
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("logit_")):
        raise VaeclipError(
            f"The encoder {checkpoint.name} is missing {len(missing):,} weights, such as {missing[0]}. Use a "
            "checkpoint with both towers: a classifier or a single tower will not do."
        )
    return model.eval()


def copy_sharing_weights(model: Any) -> Any:
    """A second set of modules over the same weights, to rearrange freely."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def modality_of(inputs: Inputs) -> str:
    return "text" if "input_ids" in inputs else "image"


def run_tower(model: Any, preprocessor: Preprocessor, batch: Inputs) -> Any:
    """The output of the tower that the batch is for."""
    if modality_of(batch) == "text":
        return model.get_text_features(**batch)
    pixels = preprocessor.normalise(batch["pixel_values"]).to(next(model.vision_model.parameters()).dtype)
    return model.get_image_features(**batch | {"pixel_values": pixels})


def unit_vectors(model: Any, preprocessor: Preprocessor, batch: Inputs) -> torch.Tensor:
    """[B, width] unit vectors."""
    return normalize(run_tower(model, preprocessor, batch).pooler_output.float(), dim=-1)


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


class Backbone:
    pools = True  # whether only the pooled output is wanted, so that the last block can skip the other tokens

    def __init__(self, checkpoint: Checkpoint, precision: str = "auto", device: str = "cpu", threads: int = 1) -> None:
        self.checkpoint, self.device, self.threads = checkpoint, device, threads
        self.reference = self._load()
        self.preprocessor, self.tokenizer = Preprocessor(checkpoint), WindowTokenizer(checkpoint)
        # On a GPU, one thread stacks and copies the next batch while the other's runs.
        self.pool = ThreadPoolExecutor(
            threads if device == "cpu" else 2, initializer=torch.set_num_threads, initargs=(1,)
        )
        self.gpu_lock = threading.Lock()
        possible = ["fp16", "bf16", "fp32"] if device == "cuda" else cpu_precisions(dict(torch.cpu.get_capabilities()))
        if precision not in ("auto", *possible):
            raise VaeclipError(f"This {device} cannot run --precision {precision}. Choose auto or one of {possible}.")
        self.precision = self._choose(possible) if precision == "auto" else self._use(precision)

    def __call__(self, items: list[Inputs]) -> np.ndarray:
        """[N, width] unit vectors for preprocessed images, or for windows of text."""
        if not items:
            return np.zeros((0, self.checkpoint.width), dtype=np.float32)
        size = _BATCH[self.device][modality_of(items[0])]
        padded = items + [items[-1]] * (-len(items) % size)
        batches = (padded[start : start + size] for start in range(0, len(padded), size))
        vectors = np.concatenate(list(self.pool.map(self._run, batches)))
        if not np.isfinite(vectors).all():
            raise FloatingPointError("The encoder gave values that are not finite. Try --precision fp32.")
        return vectors[: len(items)]

    def _load(self) -> Any:
        return load_model(self.checkpoint)

    def _forward(self, batch: Inputs) -> torch.Tensor:
        return unit_vectors(self.model, self.preprocessor, batch)

    @torch.inference_mode()
    def _run(self, items: list[Inputs]) -> np.ndarray:
        batch = stack(items)
        if self.device == "cpu":
            return self._forward(batch).numpy()
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = {name: values.pin_memory().to("cuda", non_blocking=True) for name, values in batch.items()}
            with self.gpu_lock:
                vectors = self._forward(batch)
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
        images, texts = probes.TO_CHECK.inputs(self.preprocessor, self.tokenizer).values()
        with torch.inference_mode():
            exact = [unit_vectors(self.reference, self.preprocessor, stack(items)).numpy() for items in (images, texts)]
        for precision in possible:
            self._use(precision)
            try:
                cosines = [(self(items) * wanted).sum(1) for items, wanted in zip((images, texts), exact)]
            except FloatingPointError:
                continue
            if all(cosine.mean() >= FIDELITY_MEAN and cosine.min() >= FIDELITY_WORST for cosine in cosines):
                break
        cache.remember(memo, precision.encode())
        return precision

    def _use(self, precision: str) -> str:
        self.model = self._on_cpu(precision) if self.device == "cpu" else self._on_gpu(precision)
        return precision

    def _on_cpu(self, precision: str) -> Any:
        from vaeclip.features.fused import FusedBlocks, ProbeAttention
        from vaeclip.features.graph import ACTIVATIONS

        model, family = copy_sharing_weights(self.reference), self.checkpoint.family
        towers = {}  # by modality: its module, its number of tokens, and the only token that it pools, if there is one
        if family != "siglip2":  # NaFlex masks its padding patches, which the graph cannot do
            patches = model.vision_model.embeddings.num_positions
            towers["image"] = (model.vision_model, patches, None if family == "siglip" else 0)
        if family != "chinese_clip":  # its text tower is a BERT, whose blocks differ from the graph's
            length = self.tokenizer.length
            towers["text"] = (model.text_model, length, None if family == "clip" else length - 1)
        for modality, (tower, tokens, pooled) in towers.items():
            blocks = tower.encoder
            if blocks.config.hidden_act in ACTIVATIONS:
                tower.encoder = FusedBlocks(
                    blocks,
                    weights=f"{self.checkpoint.weights}/{modality}/{len(blocks.layers)}",
                    shape=(_BATCH["cpu"][modality], tokens),
                    int8=partial(self._statistics, model, blocks, modality) if precision == "int8" else None,
                    bf16=precision != "fp32" and has_bf16(),
                    dot_products=has_dot_products(),
                    threads=self.threads,
                    causal=(family, modality) == ("clip", "text"),
                    pooled=pooled if self.pools else None,
                )
        if precision != "fp32" and has_bf16() and family != "siglip2":
            embeddings = model.vision_model.embeddings
            embeddings.patch_embedding = copy.deepcopy(embeddings.patch_embedding).bfloat16()
        if family == "siglip" and self.pools:
            model.vision_model.head.attention = ProbeAttention(model.vision_model.head)
        return model

    def _statistics(self, model: Any, blocks: Any, tower: str) -> probes.Statistics:
        batch = stack(probes.TO_BALANCE.inputs(self.preprocessor, self.tokenizer)[tower])
        return probes.input_statistics(blocks, lambda: run_tower(model, self.preprocessor, batch))

    def _on_gpu(self, precision: str) -> Any:
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[precision]
        model = copy.deepcopy(self.reference).to("cuda", dtype)
        # The patch convolution's output is transposed in memory. Every residual sum would inherit that slow layout.
        model.vision_model.embeddings.register_forward_hook(lambda module, inputs, output: output.contiguous())
        # Where Triton finds no C compiler, the blocks run uncompiled.
        torch._dynamo.config.suppress_errors = True
        for tower in (model.vision_model, model.text_model):
            for block in getattr(tower.encoder, "layers", ()):
                block.compile(dynamic=False)
        return model
