"""Readers that convert a CSV, TSV, xlsx or Parquet file to rows of strings.

Every format gives text cells with their line numbers, so that one parser handles them all and errors can name
a line. Sizes are checked before parsing. For text, CleverCSV detects the delimiter and the `csv` module reads
the rows.
"""

import csv
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit
from clevercsv import Detector
from pyarrow import ArrowException, parquet
from python_calamine import CalamineError, CalamineWorkbook

from nflkit.exceptions import DataError
from nflkit.utils.validation import get_first_line, suggest_choice

MAX_BYTES = 2**30
MAX_CELLS = 5 * 10**7
MAX_COLUMNS = 4096
DIALECT_SAMPLE_LENGTH = 2**15
NumberedRows = list[tuple[int, list[str]]]  # (line number, cells)


def read_rows(path: Path, quoted: bool = True) -> NumberedRows:
    """Return the non-empty rows. If `quoted` is False, quotation marks are ordinary characters."""
    if not path.is_file():
        siblings = map(str, path.parent.glob("*.*"))
        raise DataError(f"{path} is not a file.{suggest_choice(path, siblings, show_choices=False)}")
    _check_size(path, byte_count=path.stat().st_size)
    try:
        if is_parquet(path):
            rows = list(_read_parquet_rows(path))
        elif path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            rows = list(_read_spreadsheet_rows(path))
        else:
            rows = _read_text_rows(path, quoted)
    except (ArrowException, CalamineError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is damaged, or is not a {path.suffix} file ({get_first_line(error)})."
        ) from error
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _check_size(path: Path, byte_count: int = 0, row_count: int = 0, column_count: int = 0) -> None:
    """Raise `DataError` if any of the given sizes exceeds its limit."""
    if byte_count > MAX_BYTES or column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        limits = f"{MAX_BYTES // 2**30} GiB, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        sizes = {"bytes": byte_count, "rows": row_count, "columns": column_count}
        if column_count == 1:  # the caller counted the delimiters of unparsed text
            sizes = {"cells": row_count}
        size = " and ".join(f"{count:,} {unit}" for unit, count in sizes.items() if count)
        raise DataError(
            f"{path} is past the limits for a table: {limits}, got {size}. Pass a random sample of its rows."
        )


def _read_parquet_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    file = parquet.ParquetFile(path)
    _check_size(path, row_count=file.metadata.num_rows, column_count=file.metadata.num_columns)
    # pandas stores its index columns last, and displays them first.
    index_columns = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    names.sort(key=lambda name: name not in index_columns)
    yield 0, names
    columns = [list(map(_format_cell, column.to_pylist())) for column in file.read(names).columns]
    yield from enumerate(map(list, zip(*columns, strict=True)), start=1)


def _read_spreadsheet_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows of the only sheet that has a table."""
    if path.suffix.lower() != ".xls":
        with zipfile.ZipFile(path) as archive:
            _check_size(path, byte_count=sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = [
            sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.height > 1
        ]
    sheets = [sheet for sheet in sheets if sheet.width > 1] or sheets
    if len(sheets) > 1:
        names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise DataError(
            f"{path} has tables on several sheets ({names}), expected one. Save that sheet as a separate "
            "file."
        )
    for sheet in sheets:
        _check_size(path, row_count=sheet.height, column_count=sheet.width)
        for line, values in enumerate(sheet.to_python(), start=(sheet.start or (0,))[0] + 1):
            yield line, list(map(_format_cell, values))


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _read_text_rows(path: Path, quoted: bool) -> NumberedRows:
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text or path.suffix.lower() in (".json", ".jsonl"):
        raise DataError(
            f"{path} is of another kind: expected an uncompressed CSV, TSV, xlsx or Parquet file, got JSON "
            "or binary content."
        )
    delimiter = _detect_delimiter(path, text)
    csv.field_size_limit(MAX_BYTES)
    _check_size(path, row_count=text.count(delimiter), column_count=1)

    try:
        rows = _parse_delimited_text(path, text, delimiter, quoted)
    except DataError:
        if delimiter != "\t":
            raise
        # Tab-separated text often has unescaped quotation marks.
        rows = _parse_delimited_text(path, text, delimiter, quoted=False)
    _check_size(path, column_count=max((len(cells) for _, cells in rows), default=0))
    return rows


def _detect_delimiter(path: Path, text: str) -> str:
    """Detect the delimiter from the first complete lines of `text`."""
    prefix = text[:DIALECT_SAMPLE_LENGTH]
    lines = prefix.splitlines()
    if len(text) > DIALECT_SAMPLE_LENGTH:
        lines = lines[:-1]
    sample = "\n".join(lines)
    is_tab_separated = path.suffix.lower() == ".tsv" and "\t" in sample
    candidates = "\t" if is_tab_separated else ",;\t| "
    dialect = Detector().detect(sample or prefix, delimiters=list(candidates))
    if dialect and dialect.delimiter:
        return dialect.delimiter
    return "\t" if is_tab_separated else ","


def _parse_delimited_text(path: Path, text: str, delimiter: str, quoted: bool) -> NumberedRows:
    """Return each row with its first line number, and reject quotation marks that join rows."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows: NumberedRows = []
    first_line = 1
    try:
        for cells in reader:
            last_line = reader.line_num
            if last_line > first_line and any(
                _contains_complete_rows(cell, delimiter, len(cells)) for cell in cells
            ):
                raise DataError(
                    f"{path}, line {first_line}: a quotation mark joins the rows up to line {last_line}."
                )
            rows.append((first_line, cells))
            first_line = last_line + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {first_line}: a quotation mark is misplaced or not closed.") from error
    return rows


def _contains_complete_rows(cell: str, delimiter: str, width: int) -> bool:
    """Return whether the lines of a quoted cell are complete rows, which indicates stray quotation marks."""
    *inner_lines, _ = cell.splitlines()[1:] or [""]
    are_complete_rows = all(line.count(delimiter) == width - 1 for line in inner_lines)
    return (
        are_complete_rows
        and cell.count(delimiter) == (len(inner_lines) + 1) * (width - 1)
        and (delimiter != "," or width > 2 or len(inner_lines) > 2)
    )
