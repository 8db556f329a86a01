"""The text encoder: one pass over a text gives a vector of its meaning, and one of its style."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from vaeclip.features import probes
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.fast_model import FastModel, has_bf16, has_dot_products, load_pretrained, stack
from vaeclip.features.pixels import Inputs

MOST_TOKENS = 128
# The graph can run these. The other families run in torch.
_BERT_LIKE = ("bert", "roberta", "xlm-roberta")
# The graph is fastest with one fixed shape. So texts are packed into rows, and no work goes into padding each.
_PACKED_ROWS = 4
_PADDING = -1  # in place of a text's number
# In torch, a batch holds texts of one length, after padding to a multiple of this step.
_LENGTH_STEP = {"cpu": 1, "cuda": 32}
_TOKENS_A_BATCH = {"cpu": 512, "cuda": 32_768}


class SentenceEncoder(FastModel):
    def __init__(self, checkpoint: Checkpoint, precision: str, device: str, threads: int) -> None:
        config = checkpoint.config
        self.tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(min(MOST_TOKENS, config.get("max_position_embeddings", 512) - 2))
        self.tokenizer.no_padding()
        self.fused: Any = None
        super().__init__(checkpoint, precision, device, threads)

    def encode(self, texts: list[str]) -> np.ndarray:
        """[N, 2, width] unit vectors: the mean of each text's tokens after the last block, and after `style_block`."""
        return self(self._tokenise(texts, _LENGTH_STEP[self.device]))

    @property
    def style_block(self) -> int:
        """Two thirds of the way up, the tokens still show wording and case."""
        return max(1, 2 * self.reference.config.num_hidden_layers // 3)

    def __call__(self, items: list[Inputs]) -> np.ndarray:
        vectors = np.zeros((len(items), 2, self.checkpoint.width), dtype=np.float32)
        if not items:
            return vectors
        lengths = [len(item["input_ids"]) for item in items]
        order, batches = (self._packed if self.model is self.fused else self._by_length)(items, lengths)
        vectors[order] = self._run_batches(batches)
        return vectors

    def _by_length(self, items: list[Inputs], lengths: list[int]) -> tuple[list[int], list[list[Inputs]]]:
        """The positions of the items in the order of the batches, and those batches."""
        longest_first = sorted(range(len(items)), key=lengths.__getitem__, reverse=True)
        batches = []
        for length, positions in itertools.groupby(longest_first, lengths.__getitem__):
            same_length = [items[position] for position in positions]
            size = _TOKENS_A_BATCH[self.device] // length
            batches += [same_length[start : start + size] for start in range(0, len(same_length), size)]
        return longest_first, batches

    def _packed(self, items: list[Inputs], lengths: list[int]) -> tuple[list[int], list[list[Inputs]]]:
        """As `_by_length`, but each row of a batch holds several texts, and each token has its text's number."""
        rows = pack(lengths, MOST_TOKENS)
        rows += [[]] * (-len(rows) % _PACKED_ROWS)
        first_position = 0 if self.checkpoint.family == "bert" else self.reference.config.pad_token_id + 1
        numbers, packed = itertools.count(), []
        for row in rows:
            ids, positions = torch.zeros(2, MOST_TOKENS, dtype=torch.long)
            texts, start = torch.full_like(ids, _PADDING), 0
            for item in row:
                span = slice(start, start := start + lengths[item])
                ids[span] = items[item]["input_ids"]
                positions[span] = first_position + torch.arange(lengths[item])
                texts[span] = next(numbers)
            packed.append({"input_ids": ids, "position_ids": positions, "texts": texts})
        batches = [packed[start : start + _PACKED_ROWS] for start in range(0, len(packed), _PACKED_ROWS)]
        return [item for row in rows for item in row], batches

    def _tokenise(self, texts: list[str], step: int = 1) -> list[Inputs]:
        """Each text is padded to a multiple of `step` tokens."""
        items = []
        for encoding in map(self.tokenizer.encode, texts):
            length = max(1, len(encoding))
            encoding.pad(length + -length % step, pad_id=self.reference.config.pad_token_id or 0)
            mask = torch.arange(len(encoding)) < length
            items.append({"input_ids": torch.tensor(encoding.ids), "attention_mask": mask.long()})
        return items

    def _load(self) -> Any:
        return load_pretrained(self.checkpoint, unused=["pooler."], remedy="Use a whole text encoder.")

    def _probes(self) -> list[list[Inputs]]:
        return [self._tokenise(list(probes.TO_CHECK.texts))]

    def _forward(self, model: Any, batch: Inputs) -> torch.Tensor:
        if model is self.fused:
            sums = self._sums_of_packed(batch)
        else:
            hidden = model(**batch, output_hidden_states=True).hidden_states
            tokens = torch.stack([hidden[-1], hidden[self.style_block]], dim=1).float()
            sums = (tokens * batch["attention_mask"][:, None, :, None]).sum(2)
        return normalize(sums, dim=-1)

    def _sums_of_packed(self, batch: Inputs) -> torch.Tensor:
        from vaeclip.features.graph import MASKED

        texts = batch["texts"]
        is_other_text = texts[:, None, :, None] != texts[:, None, None, :]
        embedded = self.reference.embeddings(input_ids=batch["input_ids"], position_ids=batch["position_ids"])
        tokens = self.fused(embedded, is_other_text * MASKED).last_hidden_state
        _, lengths = texts[texts != _PADDING].unique_consecutive(return_counts=True)
        sums = torch.segment_reduce(tokens[texts != _PADDING], "sum", lengths=lengths)
        return sums.unflatten(1, (2, -1))

    def _on_cpu(self, precision: str) -> Any:
        from vaeclip.features.fused import FusedBlocks
        from vaeclip.features.graph import ACTIVATIONS, bert_graph

        config = self.reference.config
        if self.checkpoint.family not in _BERT_LIKE or config.hidden_act not in ACTIVATIONS:
            return self.reference
        shape = (_PACKED_ROWS, MOST_TOKENS)
        self.fused = FusedBlocks(
            partial(bert_graph, self.reference.encoder.layer, config, shape=shape, style_block=self.style_block),
            name=f"{self.checkpoint.weights}/{shape}/{self.style_block}",
            int8=self._statistics if precision == "int8" else None,
            bf16=precision != "fp32" and has_bf16(),
            dot_products=has_dot_products(),
            threads=self.threads,
        )
        return self.fused

    def _statistics(self) -> probes.Statistics:
        """The probes are joined into one text, since padding would count among a layer's inputs."""
        batch = stack(self._tokenise([" ".join(text[:70] for text in probes.TO_BALANCE.texts)]))
        return probes.input_statistics(self.reference.encoder, lambda: self.reference(**batch))


def pack(lengths: list[int], room: int) -> list[list[int]]:
    """The positions of `lengths`, in rows that add up to at most `room`. A row keeps taking the longest that fits."""
    waiting: list[list[int]] = [[] for _ in range(room + 1)]  # by length
    for position, length in enumerate(lengths):
        waiting[length].append(position)
    rows = []
    while any(waiting):
        row, left = [], room
        for length in range(room, 0, -1):
            while length <= left and waiting[length]:
                row.append(waiting[length].pop())
                left -= length
        rows.append(row)
    return rows
