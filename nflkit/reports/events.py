"""Reading a stage's TensorBoard event files."""

from dataclasses import dataclass
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Curve = dict[int, float]  # maps each step to its value
MAX_POINTS = 2000


@dataclass(frozen=True)
class EventLog:
    """A stage's scalar `curves` and its last logged `images`, both by tag."""

    curves: dict[str, Curve]
    images: dict[str, bytes]

    @classmethod
    def read(cls, stage_directory: Path, downsample: bool = True) -> "EventLog":
        """Read the event files. With `downsample`, each curve keeps at most `MAX_POINTS` random points."""
        if not stage_directory.is_dir():
            return cls({}, {})
        size_guidance = {"scalars": MAX_POINTS if downsample else 0, "images": 1}
        accumulator = EventAccumulator(str(stage_directory), size_guidance, purge_orphaned_data=False)
        accumulator.Reload()
        tags = accumulator.Tags()
        curves = {}
        for tag in tags["scalars"]:
            # A resumed run logs some steps again, and the later value overwrites the earlier one.
            curve = {event.step: event.value for event in accumulator.Scalars(tag)}
            curves[tag] = dict(sorted(curve.items()))
        images = {}
        for tag in tags["images"]:
            last_event = accumulator.Images(tag)[-1]
            images[tag] = last_event.encoded_image_string
        return cls(curves, images)
