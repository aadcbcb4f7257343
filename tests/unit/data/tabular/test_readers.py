import csv
import io

import pytest
import torch

from nflkit import InputError
from nflkit.data.tabular import readers
from nflkit.data.tabular.table import Table
from tests.helpers.tables import create_csv, create_customer_table, load_tensors, write_table


def write_workbook():
    create_customer_table().to_excel(file := io.BytesIO(), index=False, startrow=2, startcol=1)
    return write_table(file.getvalue(), "table.xlsx")


def write_padded_csv():
    rows = csv.reader(io.StringIO(create_csv()))
    return write_table("\n".join(" ;  ".join(row) + " " for row in rows))


TABLE_WRITERS = {
    "semicolons and decimal commas": lambda: write_table(create_csv(sep=";", decimal=",")),
    "the same without a header": lambda: write_table(create_csv(sep=";", decimal=",", header=False)),
    "tabs": lambda: write_table(create_csv(sep="\t"), "table.txt"),
    "bars": lambda: write_table(create_csv(sep="|")),
    "byte-order mark": lambda: write_table(create_csv().encode("utf-8-sig")),
    "UTF-16": lambda: write_table(create_csv(sep="\t").encode("utf-16")),
    "Windows": lambda: write_table(create_csv(lineterminator="\r\n").encode("cp1252")),
    "old Mac line ends": lambda: write_table(create_csv(lineterminator="\r")),
    "spaces": write_padded_csv,
    "letter case": lambda: write_table(create_csv()[:3000].upper() + create_csv()[3000:]),
    "empty rows": lambda: write_table("\n" + create_csv().replace("no\n", "no\n\n,,,,\n  \n", 9)),
    "title": lambda: write_table("Customers, 2023\nexported by hand,,,,\n\n" + create_csv()),
    "no header": lambda: write_table(create_csv(header=False)),
    "repeated header": lambda: write_table(
        create_csv().replace("no\n", "no\nid,income,town,joined,stays\n", 1)
    ),
    "a title at both edges": lambda: write_table("Survey,,,,Exported 2024\n" + create_csv()),
    "row numbers": lambda: write_table(create_csv(index=True)),
    "a Parquet index": lambda: write_table(
        create_customer_table().set_index("id").to_parquet(), "table.parquet"
    ),
    "closing separators": lambda: write_table(create_csv().replace("\n", ",\n")),
    "all quoted": lambda: write_table(create_csv(quoting=csv.QUOTE_ALL)),
    "other marks for missing": lambda: write_table(create_csv(na_rep="N/A")),
    "money": lambda: write_table(create_csv(float_format="${:,.2f}".format)),
    "day first": lambda: write_table(create_csv(date_format="%d.%m.%Y")),
    "month first": lambda: write_table(create_csv(date_format="%m/%d/%Y")),
    "named months": lambda: write_table(create_csv(date_format="%d %b %Y")),
    "labels with a full stop": lambda: write_table(create_csv().replace("yes\n", "yes.\n", 40)),
    "xlsx": write_workbook,
    "Parquet": lambda: write_table(create_customer_table().to_parquet(), "table.parquet"),
}


@pytest.mark.parametrize("variant", TABLE_WRITERS)
def test_file_variant_gives_same_tensors_as_plain_csv(variant):
    torch.testing.assert_close(
        load_tensors(TABLE_WRITERS[variant]()),
        load_tensors(write_table(create_csv(), "clean.csv")),
        atol=0,
        rtol=0,
    )


@pytest.mark.parametrize("variant", ["tabs", "xlsx", "Parquet"])
def test_table_exceeding_cell_limit_is_rejected(monkeypatch, variant):
    monkeypatch.setattr(readers, "MAX_CELLS", 1000)
    with pytest.raises(InputError, match="past the limits"):
        load_tensors(TABLE_WRITERS[variant]())


def test_unbalanced_quotes_in_tsv_do_not_join_rows():
    table = Table.read(write_table('text\tlabel\n"No, he said\ta\nShe said "yes" twice\tb\n'), header=True)
    assert table.cells[:, 0].tolist() == ['"No, he said', 'She said "yes" twice']
    table = Table.read(write_table('text\tlabel\n"big\ta\nsmall\tb\npipe 12"\ta\n'), header=True)
    assert len(table) == 3
