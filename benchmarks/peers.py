"""What users would run instead. Each writes its embeddings a batch at a time, so that all are timed alike.

python benchmarks/peers.py KIND PAIRS.csv OUT BATCH ACTORS
"""

import csv
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ENCODER = "google/siglip2-base-patch16-224"
kind, corpus, out, batch_size, actors = *sys.argv[1:4], *map(int, sys.argv[4:])
threads = len(os.sched_getaffinity(0)) // actors


class Transformers:
    def __init__(self, dtype="float32"):
        import torch
        import transformers

        torch.set_num_threads(threads)
        self.model = transformers.AutoModel.from_pretrained(ENCODER, dtype=dtype).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(ENCODER)

    def encode(self, pixels, ids):
        import torch

        with torch.inference_mode():
            images = self.model.get_image_features(pixel_values=pixels.to(self.model.dtype)).pooler_output
            return images.float().numpy(), self.model.get_text_features(input_ids=ids).pooler_output.float().numpy()

    def __call__(self, batch):
        from PIL import Image

        images = [Image.open(path).convert("RGB") for path in batch["image"]]
        texts = [text.lower() for text in batch["text"]]
        inputs = self.processor(
            images=images, text=texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
        )
        found = dict(
            zip(
                ("image_embedding", "text_embedding"),
                map(list, self.encode(inputs["pixel_values"], inputs["input_ids"])),
            )
        )
        pq.write_table(pa.table({"id": list(batch["id"])} | found), f"{out}/part-{batch['id'][0]}.parquet")
        return {"id": np.array(batch["id"])}


class OpenVino(Transformers):
    """The model converted as it is, in bf16, with one stream a core."""

    def __init__(self):
        import openvino as ov
        import torch

        super().__init__()
        model = self.model

        class Both(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, pixels, ids):
                return model.get_image_features(pixel_values=pixels).pooler_output, model.get_text_features(
                    input_ids=ids
                ).pooler_output

        example = torch.zeros(batch_size, 3, 224, 224), torch.zeros(batch_size, 64, dtype=torch.long)
        with torch.no_grad():
            graph = ov.convert_model(Both(), example_input=example, input=[list(each.shape) for each in example])
        self.compiled = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "bf16", "NUM_STREAMS": actors})
        self.local = threading.local()

    def encode(self, pixels, ids):
        self.local.request = getattr(self.local, "request", None) or self.compiled.create_infer_request()
        return self.local.request.infer([pixels.numpy(), ids.numpy()]).to_tuple()


with open(corpus, newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
batches = [pa.Table.from_pylist(rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)]
os.makedirs(out)

if kind == "openvino":
    with ThreadPoolExecutor(actors) as pool:
        list(pool.map(OpenVino(), (batch.to_pydict() for batch in batches)))
elif kind == "daft":
    import daft

    @daft.cls(max_concurrency=actors, use_process=True)
    class Embed:
        def __init__(self):
            self.run = Transformers("bfloat16")

        @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=batch_size)
        def __call__(self, ids, texts, images):
            return self.run({"id": ids.to_pylist(), "text": texts.to_pylist(), "image": images.to_pylist()})[
                "id"
            ].tolist()

    daft.from_pylist(rows).into_batches(batch_size).select(Embed()(*map(daft.col, ("id", "text", "image")))).collect()
else:
    from vaeclip.runtime.session import connect

    connect()  # a private Ray, as vaeclip gets
    import ray.data

    ray.data.from_arrow(batches).map_batches(
        Transformers,
        fn_constructor_args=(kind,),
        batch_size=batch_size,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(size=actors),
    ).materialize()
