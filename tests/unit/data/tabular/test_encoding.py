import numpy as np
import torch

from nflkit import TableData
from nflkit.utils import portable_rng
from tests.helpers.tables import create_csv, create_customer_table, write_table


def test_inputs_are_ranks_and_indicators():
    data = TableData(write_table(create_csv()), test_fraction=0)
    dataset = data.datasets["counted"]
    inputs, _ = dataset.__getitems__(list(range(len(dataset))))
    counted_frame = create_customer_table().iloc[dataset.rows]
    assert data.numeric_inputs == 4  # income and 3 date parts
    assert data.input_shape == (8,)  # plus indicators for missing income and 3 towns
    has_income = counted_frame.income.notna().to_numpy()
    assert (np.diff(inputs[:, 0].numpy()[has_income][counted_frame.income[has_income].argsort()]) >= 0).all()
    assert inputs[:, 4].tolist() == (~has_income).tolist()
    assert (
        len({(town, *row) for town, row in zip(counted_frame.town, inputs[:, 5:].tolist(), strict=True)}) == 3
    )


def test_encoding_is_independent_of_counted_rows():
    frame = create_customer_table()
    counted_indices = portable_rng.draw_permutation("table", 300)[60:].numpy()
    expected = TableData(write_table(create_csv())).encoding.rules
    frame.loc[counted_indices, ["income", "town"]] = 1e9, "Elsewhere"
    assert TableData(write_table(frame.to_csv(index=False))).encoding.rules == expected


def test_text_in_numeric_column_becomes_indicators():
    frame = create_customer_table().astype({"income": object})
    frame.loc[::3, "income"] = "unknown"
    encoder = TableData(write_table(frame.to_csv(index=False))).encoding.rules[0]
    assert encoder.kind == "number"
    assert len(encoder.scales) == 1
    assert set(encoder.categories) == {"unknown", ""}


def test_new_row_encoding_is_independent_of_other_rows():
    lines = [f"{index % 2};{index**2 + 100:,}".replace(",", ".") + f";{index % 7}.5" for index in range(100)]
    encoding = TableData(write_table("\n".join(lines)), target=1, decimal=",").encoding

    def encode_inputs(content):
        return encoding.encode(encoding.layout.read_table(write_table(content, "new.csv"))).create_inputs(
            slice(None)
        )

    all_inputs = encode_inputs("\n".join(lines))
    assert torch.equal(encode_inputs(lines[50]), all_inputs[50:51])
    assert (all_inputs[:, 0].diff() >= 0).all()
    assert torch.equal(encode_inputs("0;2.600;\n1;2.701;")[:, 0], all_inputs[50:52, 0])
