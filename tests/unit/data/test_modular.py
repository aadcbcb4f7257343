import nflkit


def test_splits_cover_modular_division_table():
    splits = {name: dataset.rows for name, dataset in nflkit.ModularDivision(11).datasets.items()}
    quotients = {(a, b): quotient for rows in splits.values() for a, b, quotient in rows.tolist()}
    assert quotients == {(a, b): a * pow(b, -1, 11) % 11 for a in range(11) for b in range(1, 11)}


def test_splits_have_expected_sizes():
    splits = {name: dataset.rows for name, dataset in nflkit.ModularDivision(11).datasets.items()}
    assert [len(rows) for rows in splits.values()] == [33, 39, 38]
