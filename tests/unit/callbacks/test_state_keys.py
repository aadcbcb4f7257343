"""Checkpoint state keys are literals, so that renaming a callback does not change checkpoints."""

from nflkit import PACBayesBound


def test_state_key_is_independent_of_class_name():
    original_name = PACBayesBound.__qualname__
    PACBayesBound.__qualname__ = "Renamed"
    try:
        assert PACBayesBound("untrained").state_key == "PACBayesBound"
    finally:
        PACBayesBound.__qualname__ = original_name


def test_subclass_has_its_own_state_key():
    assert type("CustomBound", (PACBayesBound,), {})("untrained").state_key == "CustomBound"
