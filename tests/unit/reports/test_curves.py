from nflkit.reports.curves import detect_grokking


def test_detect_grokking_requires_delay_between_fitting_and_generalizing():
    curves = {
        "fitted/accuracy": {10: 0.5, 20: 1.0, 90: 1.0},
        "val/accuracy": {10: 0.0, 20: 0.1, 90: 0.9},
        "ed/train/raw": {10: 1.0, 20: 3.0, 90: 2.0},
    }
    assert detect_grokking(curves) == {
        "memorized_step": 20,
        "transition_step": 90,
        "peak_steps": {"ed_raw": 20},
    }
    assert detect_grokking(curves | {"val/accuracy": {20: 0.9}}) is None
