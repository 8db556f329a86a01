"""Writing and reading the Parquet parts of an output."""

import errno
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vaeclip import hashing, storage
from vaeclip.errors import DamagedFile
from vaeclip.manifest import Manifest, PartsManifest, StorePart
from vaeclip.store.columns import EMBEDDINGS, count_values
from vaeclip.store.outputs import Output


def write_part(url: str, table: pa.Table) -> str:
    """Returns the file's checksum."""
    sink = pa.BufferOutputStream()
    # Embeddings neither repeat nor compress, and reading is twice as fast without trying.
    compressible = [field.name for field in table.schema if field.type != pa.list_(pa.float16())]
    pq.write_table(
        table,
        sink,
        use_dictionary=["label", "split", "status"],
        compression=dict.fromkeys(compressible, "zstd"),
        write_statistics=False,
        write_page_checksum=True,
    )
    content = memoryview(sink.getvalue())
    storage.write(url, content)
    return hashing.checksum(content)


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
    if hashing.checksum(memoryview(content)) != checksum:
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


def read_table(output: Output[Manifest], name: str, columns: list[str] | None = None) -> pa.Table:
    """One Parquet file of an output."""
    return read_part(f"{output.url}/{name}", columns, output.checksum(name))


def read_parts(output: Output[PartsManifest], columns: list[str] | None = None) -> Iterator[pa.Table]:
    names = {f"{output.url}/{part.name}": part.name for part in output.manifest.parts}
    return storage.map_urls(lambda url: read_table(output, names[url], columns), list(names))


def read_blocks(output: Output[PartsManifest], columns: list[str], rows: int) -> Iterator[pa.Table]:
    """All the parts, joined into tables of about `rows` rows."""
    parts: list[pa.Table] = []
    for part in read_parts(output, columns):
        if sum(map(len, parts)) >= rows:
            yield pa.concat_tables(parts).combine_chunks()
            parts = []
        parts.append(part)
    yield pa.concat_tables(parts).combine_chunks()


def summarise_store_part(name: str, part: pa.Table) -> StorePart:
    """A part's entry in the store's manifest."""
    return StorePart(
        name=name,
        rows=len(part),
        status=count_values(part["status"]),
        labelled=len(part) - part["label"].null_count,
        precision=part.schema.metadata[b"precision"].decode(),
    )


def add_counts(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    total = Counter[str]()
    for some in counts:
        total.update(some)
    return total
