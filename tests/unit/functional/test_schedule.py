import math

import pytest

from nflkit.exceptions import SettingError
from nflkit.functional.schedule import PenaltySchedule


def test_weight_rises_along_quarter_sine_after_start():
    actual = [PenaltySchedule(2.0, 0.2, 0.3).get_weight(index, 10) for index in range(6)]
    assert actual == pytest.approx([0, 0, 1, math.sqrt(3), 2, 2])


@pytest.mark.parametrize(("total_batches", "may_end_early"), [(None, False), (-1, False), (10**6, True)])
def test_open_ended_ramp_starts_immediately_and_takes_500_batches(total_batches, may_end_early):
    actual = [PenaltySchedule(1.0).get_weight(index, total_batches, may_end_early) for index in (249, 499)]
    assert actual == pytest.approx([math.sqrt(0.5), 1])


@pytest.mark.parametrize(("ramp", "expected"), [(0.6, [0, 0, 0.5, 1]), (0, [0, 0, 1, 1])])
def test_weight_at_progress_follows_ramp(ramp, expected):
    actual = [PenaltySchedule(1.0, 0.2, ramp).get_weight_at_progress(value) for value in (0, 0.2, 0.4, 1)]
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("name", "value"), [("weight", -1), ("weight", math.nan), ("start", 1), ("ramp", 2)])
def test_error_names_parameter_and_value(name, value):
    with pytest.raises(SettingError, match=f"{name}: .*got {value}"):
        PenaltySchedule(**{name: value})
