"""The Parquet parts of a store, and reading them back a part at a time."""

import errno
import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vaeclip import storage
from vaeclip.corpus.columns import find_column
from vaeclip.errors import DamagedFile, VaeclipError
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


def image_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def text_hash(text: str | None) -> str | None:
    return image_hash(text.encode()) if text else None


def write_part(url: str, table: pa.Table) -> str:
    """Returns the file's checksum."""
    sink = pa.BufferOutputStream()
    # Embeddings neither repeat nor compress, and reading is twice as fast without trying.
    plain = [name for name in table.column_names if name not in EMBEDDINGS]
    pq.write_table(
        table,
        sink,
        use_dictionary=["label", "split", "status"],
        compression=dict.fromkeys(plain, "zstd"),
        write_statistics=False,
        write_page_checksum=True,
    )
    content = memoryview(sink.getvalue())
    storage.write(url, content)
    return storage.checksum(content)


@storage.retried
def read_part(url: str, columns: list[str] | None = None, checksum: str | None = None) -> pa.Table:
    """The pages that are read are checked against their own checksums.

    Embeddings are nearly all of a part. So a read that includes them checks the whole file against `checksum`, which
    is faster than checking its pages and also notices a part that has been replaced.
    """
    whole = checksum is not None and (columns is None or not set(EMBEDDINGS).isdisjoint(columns))
    try:
        with pa.OSFile(url) if storage.is_local(url) else storage.stream(url) as file:
            source = _read_whole(url, file, checksum) if whole else file
            return pq.ParquetFile(source, page_checksum_verification=not whole).read(columns, use_threads=False)
    except (OSError, pa.ArrowException, UnicodeError) as error:
        # Arrow reports a damaged page as an OSError too, but one without the number that a failing disk gives.
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        raise DamagedFile.at(url, str(error).strip()[:200]) from None


def _read_whole(url: str, file: Any, checksum: str | None) -> pa.BufferReader:
    content = file.read_buffer() if isinstance(file, pa.OSFile) else pa.py_buffer(file.read())
    if storage.checksum(memoryview(content)) != checksum:
        raise DamagedFile.at(url)
    return pa.BufferReader(content)


def check_embeddings(url: str, part: pa.Table) -> None:
    """Parts from before 0.3.0 have no checksums. Damage still shows in embeddings that are not of unit length."""
    for name in set(EMBEDDINGS).intersection(part.column_names):
        vectors = part[name].drop_null()
        if len(vectors):
            values = pc.list_flatten(vectors).to_numpy().reshape(len(vectors), -1).astype(np.float32)
            if not np.allclose(np.linalg.norm(values, axis=1), 1, atol=0.01):
                raise DamagedFile.at(url, "some embeddings are not of unit length")


def read_named(output: Output, name: str, columns: list[str] | None = None) -> pa.Table:
    return read_part(f"{output.url}/{name}", columns, output.checksum(name))


def read_parts(output: Output, columns: list[str] | None = None) -> Iterator[pa.Table]:
    names = {f"{output.url}/{part['name']}": part["name"] for part in output.manifest["parts"]}
    return storage.map_urls(lambda url: read_named(output, names[url], columns), list(names))


def read_blocks(output: Output, columns: list[str], rows: int) -> Iterator[pa.Table]:
    """All the parts, joined into tables of about `rows` rows."""
    parts: list[pa.Table] = []
    for part in read_parts(output, columns):
        if sum(map(len, parts)) >= rows:
            yield pa.concat_tables(parts).combine_chunks()
            parts = []
        parts.append(part)
    yield pa.concat_tables(parts).combine_chunks()


def count(column: pa.ChunkedArray) -> Counter[str]:
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(column).to_pylist() if row["values"]})


def summarise(name: str, part: pa.Table) -> dict[str, Any]:
    """A part's entry in the manifest."""
    return {
        "name": name,
        "rows": len(part),
        "status": count(part["status"]),
        "labelled": len(part) - part["label"].null_count,
        "precision": part.schema.metadata[b"precision"].decode(),
    }


class PartToScore(NamedTuple):
    source: str  # the URL of a store's part
    checksum: str | None
    name: str  # of the part of scores
    target: str  # the URL at which to write it


def summarise_scores(name: str, part: pa.Table) -> dict[str, Any]:
    """`source` is the checksum of the store's part that was scored."""
    source = (part.schema.metadata or {}).get(b"source", b"").decode() or None
    counts = {"status": count(part["status"]), "predictions": count(part["prediction"])}
    return {"name": name, "rows": len(part), **counts, "source": source}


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

    def headers(self, role: str) -> list[str]:
        """What the corpus called its column of ids or of labels. Stores from before 0.3.0 know only a named one."""
        named = self.manifest["job"].get(f"{role}_column")
        return self.manifest.get("headers", {}).get(role) or ([named] if named else [])

    def derived_parts(self) -> dict[str, dict[str, Any]]:
        """The name of each part of an output that has this store's rows, with the entry of the part that it is from."""
        return {part["name"].rpartition(".")[0] + ".parquet": part for part in self.manifest["parts"]}

    def read(self, part: str, columns: list[str]) -> pa.Table:
        return read_named(self.output, part, columns)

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
        return storage.map_urls(lambda url: self.read(url.rpartition("/")[2], columns).take(wanted[url]), list(wanted))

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
