import io

import pytest
from PIL import Image

from nflkit.utils.figure_files import publish_figures
from tests.helpers import load_events


def create_png(color):
    content = io.BytesIO()
    Image.new("RGB", (2, 2), color).save(content, "png")
    return content.getvalue()


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "figures").mkdir()
    return tmp_path / "figures"


@pytest.mark.parametrize("name", ["curves.png", "notes.png", "events.out.tfevents.1.host"])
def test_file_of_user_is_preserved(directory, name):
    (directory / name).write_bytes(b"content")
    for color in ("red", "blue"):
        publish_figures({"curves": create_png(color)}, directory.parent)
    assert (directory / name).read_bytes() == b"content"


def test_figure_with_taken_name_keeps_one_alternative_name(directory):
    (directory / "curves.png").write_bytes(b"content")
    for color in ("red", "blue"):
        publish_figures({"curves": create_png(color)}, directory.parent)
    assert (directory / "curves-2.png").read_bytes() == create_png("blue")
    assert len(list(directory.glob("*.png"))) == 2


def test_figure_edited_by_user_is_preserved(directory):
    publish_figures({"curves": create_png("red")}, directory.parent)
    (directory / "curves.png").write_bytes(create_png("green"))
    publish_figures({"curves": create_png("blue")}, directory.parent)
    assert (directory / "curves.png").read_bytes() == create_png("green")


def test_tensorboard_has_latest_version_of_each_figure(directory):
    publish_figures({"curves": create_png("red"), "sweep": create_png("red")}, directory.parent)
    publish_figures({"curves": create_png("blue")}, directory.parent)
    events = load_events(directory)
    assert [event.encoded_image_string for event in events.Images("curves")] == [create_png("blue")]
    assert len(events.Images("sweep")) == 1
