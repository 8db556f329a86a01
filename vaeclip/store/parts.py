"""The Parquet parts of a store, and reading them back a part at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vaeclip import storage
from vaeclip.corpus.columns import find_column
from vaeclip.errors import VaeclipError
from vaeclip.store.outputs import Output

EMBEDDINGS = ["image_embedding", "text_embedding"]
HASHES = ["image_hashes", "image_phashes", "text_hash"]


def embedding_column(vectors: list[np.ndarray | None], width: int) -> pa.Array:
    """Variable-size lists, because Parquet readers disagree about nulls in fixed-size ones."""
    absent = np.array([vector is None for vector in vectors], dtype=bool)
    values = np.array([vector for vector in vectors if vector is not None], dtype=np.float16).reshape(-1)
    offsets = np.concatenate([[0], np.cumsum(~absent)]).astype(np.int32) * width
    return pa.ListArray.from_arrays(offsets, pa.array(values), mask=pa.array(absent))


def embedding_matrix(column: pa.ChunkedArray, width: int, dtype: type = np.float16) -> np.ndarray:
    """[N, width], with zeros where the embedding is absent."""
    matrix: np.ndarray = np.zeros((len(column), width), dtype=dtype)
    matrix[present(column)] = pc.list_flatten(column).to_numpy().reshape(-1, width)
    return matrix


def present(column: pa.ChunkedArray) -> np.ndarray:
    return column.is_valid().to_numpy(zero_copy_only=False)


def write_part(url: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    # Embeddings neither repeat nor compress, and reading is twice as fast without trying.
    plain = [name for name in table.column_names if name not in EMBEDDINGS]
    pq.write_table(
        table,
        sink,
        use_dictionary=["label", "split", "status"],
        compression=dict.fromkeys(plain, "zstd"),
        write_statistics=False,
    )
    storage.write(url, memoryview(sink.getvalue()))


@storage.retried
def read_part(url: str, columns: list[str] | None = None) -> pa.Table:
    try:
        with pa.OSFile(url) if storage.is_local(url) else storage.stream(url) as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise VaeclipError(
            f"{url} is missing or damaged ({error}). Delete it and run the command that wrote it again."
        ) from None


def read_parts(output: Output, columns: list[str] | None = None) -> Iterator[pa.Table]:
    urls = [f"{output.url}/{part['name']}" for part in output.manifest["parts"]]
    return storage.each(lambda url: read_part(url, columns), urls)


def count(column: pa.ChunkedArray) -> Counter[str]:
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(column).to_pylist() if row["values"]})


def summarise(name: str, part: pa.Table) -> dict[str, Any]:
    """A part's entry in the manifest. It needs only the columns `status` and `label`."""
    return {
        "name": name,
        "rows": len(part),
        "status": count(part["status"]),
        "labelled": len(part) - part["label"].null_count,
        "precision": part.schema.metadata[b"precision"].decode(),
    }


def summarise_scores(name: str, part: pa.Table) -> dict[str, Any]:
    return {"name": name, "rows": len(part), "status": count(part["status"]), "predictions": count(part["prediction"])}


def entries(
    folder: str,
    names: Collection[str],
    known: dict[str, dict[str, Any]],
    summary: Callable[[str, pa.Table], dict[str, Any]],
    columns: list[str],
) -> list[dict[str, Any]]:
    """The manifest's entry for each part. Those of a run that was stopped are not `known`, and are read."""
    unknown = [name for name in names if name not in known]
    read = storage.each(lambda url: read_part(url, columns), [f"{folder}/{name}" for name in unknown])
    known = known | {name: summary(name, part) for name, part in zip(unknown, read)}
    return [known[name] for name in names]


def total(parts: list[dict[str, Any]], field: str) -> Counter[str]:
    return sum((Counter(part[field]) for part in parts), Counter())


class Store:
    """A finished store."""

    def __init__(self, url: storage.PathLike) -> None:
        self.url = storage.absolute(url)
        self.output = Output.open(self.url, "store")
        self.manifest = self.output.manifest
        self.encoder: dict[str, Any] = self.manifest["encoder"]
        self.width: int = self.encoder["width"]
        self.parts: list[str] = [part["name"] for part in self.manifest["parts"]]
        self.rows: int = sum(part["rows"] for part in self.manifest["parts"])
        self.fingerprint = storage.digest(self.parts, self.encoder["weights"])

    def scan(self, columns: list[str]) -> Iterator[pa.Table]:
        return read_parts(self.output, columns)

    def take(self, rows: np.ndarray, columns: list[str]) -> Iterator[pa.Table]:
        """The given rows, which ascend and count across parts. Parts that hold none of them are not opened."""
        starts = np.cumsum([0, *(part["rows"] for part in self.manifest["parts"])])
        wanted = {
            f"{self.url}/{part}": some - start
            for part, start, some in zip(self.parts, starts, np.split(rows, np.searchsorted(rows, starts[1:-1])))
            if len(some)
        }
        return storage.each(lambda url: read_part(url, columns).take(wanted[url]), list(wanted))

    def rows_at(self, rows: np.ndarray, columns: list[str]) -> pa.Table:
        """A few rows, in the order given."""
        ascending, place = np.unique(rows, return_inverse=True)
        return pa.concat_tables(self.take(ascending, columns)).take(place)

    def check_encoder(self, model: Output) -> None:
        needed = model.manifest["encoder"]
        if needed["weights"] != self.encoder["weights"]:
            raise VaeclipError(
                f"The model {model.url} needs the encoder {needed['name']} (weights {needed['weights'][:12]}), but "
                f"{self.url} was embedded with {self.encoder['name']} (weights {self.encoder['weights'][:12]}). "
                "Embed the corpus with the model's encoder."
            )

    def column(self, name: str) -> str:
        """The store's spelling of a column that the user names."""
        return stored_column(name, self.manifest["carried"], self.url)


def stored_column(name: str, carried: list[str], where: str) -> str:
    columns = ["id", "label", "split", "group", "status", *carried]
    if not (found := find_column(columns, f"source_{name}") or find_column(columns, name)):
        raise VaeclipError(f"{where} has no column {name!r}. Its columns: {columns}.")
    return found[0]
