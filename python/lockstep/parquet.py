"""Writes Parquet files in the form that core/data/formats/csv/cell_table.h describes."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from lockstep.errors import Error, at, needing

CELL_START, ROW_END = b"\xff", b"\xfe"
FILE_SHIFT = 32
BATCH_BYTES, MOST_BATCH_ROWS = 1 << 24, 1 << 14


def _look_up(schema: Any, writer: bytes, *keys: str) -> Any:
    """Gives a part of the JSON that a library left in the schema's metadata, or None."""
    try:
        found = json.loads((schema.metadata or {})[writer])
        for key in keys:
            found = found[key]
    except (KeyError, TypeError, ValueError):
        return None
    return found


def _class_names(features: Any, name: str) -> list[str] | None:
    """Gives the names of a ClassLabel of the datasets library, if they tell its classes apart."""
    feature = features.get(name) if isinstance(features, dict) else None
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return None
    listed = feature.get("names")
    names = [str(label).strip() for label in listed] if isinstance(listed, list) else []
    return names if names and all(names) and len(set(names)) == len(names) else None


def _describe_columns(schema: Any) -> list[dict[str, Any]]:
    from pyarrow import types

    readable = (
        *(types.is_null, types.is_boolean, types.is_integer, types.is_floating, types.is_decimal),
        *(types.is_date, types.is_time, types.is_timestamp),
        *(types.is_string, types.is_large_string, types.is_string_view),
    )
    features = _look_up(schema, b"huggingface", "info", "features")
    indices = _look_up(schema, b"pandas", "index_columns")
    columns: dict[str, dict[str, Any]] = {}
    for field in schema:
        if field.name in columns:
            raise Error(f"two columns are both called {field.name!r}; rename one")
        column = columns[field.name] = {"name": field.name}
        kind = field.type.value_type if types.is_dictionary(field.type) else field.type
        if not any(is_kind(kind) for is_kind in readable):
            column["unreadable"] = f"values of the type {str(kind).partition('<')[0]}"
        if isinstance(indices, list) and field.name in indices:
            column["is_index"] = True
        if types.is_integer(kind) and (names := _class_names(features, field.name)):
            column["labels"] = names
    return list(columns.values())


def _check_same_columns(
    columns: list[dict[str, Any]], first: list[dict[str, Any]], first_name: str
) -> None:
    ours, theirs = ({column["name"]: column for column in some} for some in (columns, first))
    for name, column in (ours | theirs).items():
        if name not in ours or name not in theirs:
            if column.get("is_index"):
                continue  # pandas stores an index only where it is not a plain range.
            raise Error(f"only one of this file and {first_name} has the column {name!r}; add it")
        if any(ours[name].get(key) != theirs[name].get(key) for key in ("labels", "unreadable")):
            raise Error(
                f"the column {name!r} has other classes or another type than in {first_name}; "
                "save the files alike"
            )


def _to_cells(values: Any, column: dict[str, Any], first_row: int) -> Any:
    """Gives a column's values as bytes. Every float reads back with the bits that it had."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
    if labels := column.get("labels"):
        values = values.cast(pa.int64())
        is_stray = pc.or_(pc.less(values, -1), pc.greater_equal(values, len(labels)))
        if (row := pc.index(is_stray, True).as_py()) >= 0:
            raise Error(
                f"row {first_row + row} (counting from 0): column {column['name']!r} holds "
                f"{values[row]}, but the file names {len(labels)} classes; correct it"
            )
        # -1 stands for a row with no label.
        values = pa.array(["", *labels]).take(pc.add(values, 1))
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))  # UTC needs no table of time zones.
    values = values.cast(pa.large_string())
    values.validate(full=True)  # Bytes that are not UTF-8 could pass for the end of a cell.
    return values.cast(pa.large_binary())


def _write_file(file: Any, index: int, columns: list[dict[str, Any]], out: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    empty, cell_start, row_end = (
        pa.scalar(text, pa.large_binary()) for text in (b"", CELL_START, ROW_END)
    )
    present = set(file.schema_arrow.names)
    read = [c["name"] for c in columns if "unreadable" not in c and c["name"] in present]
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    size = max(min(BATCH_BYTES // max(row_bytes, 1), MOST_BATCH_ROWS), 1)
    done = 0
    for batch in file.iter_batches(size, columns=read, use_threads=False):
        first = (index << FILE_SHIFT) + done + 1
        lines = pa.array(range(first, first + batch.num_rows), pa.int64())
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        cells = [_to_cells(lines, {}, done)]
        for column in columns:
            name = column["name"]
            with _reading(f"column {name!r}"):
                cells.append(_to_cells(arrays[name], column, done) if name in arrays else empty)
        rows = pc.binary_join_element_wise(*cells, cell_start, null_handling="replace")
        rows = pc.binary_join_element_wise(rows, empty, row_end)
        out.write(b"".join(rows.to_pylist()))
        done += batch.num_rows


@contextmanager
def _reading(what: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:  # Such as a full disk.
            raise
        cause = " ".join(str(error).split())[:200]
        raise Error(f"pyarrow cannot read {what} ({cause}); copy or save the file again") from None


def write_cells(files: list[tuple[str, int]], source: int, out: IO[bytes]) -> None:
    """`files` has each file's name and size, and the descriptor `source` their bytes in turn."""
    with needing("pyarrow", extra="parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

    joined = pa.py_buffer(mmap.mmap(source, 0, access=mmap.ACCESS_READ))
    columns: list[dict[str, Any]] = []
    begin = 0
    for index, (name, size) in enumerate(files):
        with at(name), _reading("it"):
            file = pq.ParquetFile(
                pa.BufferReader(joined.slice(begin, size)), page_checksum_verification=True
            )
            own = _describe_columns(file.schema_arrow)
            columns = columns if index else own
            _check_same_columns(own, columns, files[0][0])
            _write_file(file, index, columns, out)
        begin += size
    out.write(json.dumps(columns).encode())
