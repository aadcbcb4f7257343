"""The shared figure style, and the encoding of figures as PNG data and TensorBoard summaries."""

import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

# The Okabe-Ito palette, which is colour-blind safe.
COLOR_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def create_panels(
    panel_count: int = 1, columns: int = 3, size: tuple[float, float] = (4.2, 3.1)
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` styled axes, each of `size` (width, height) in inches.

    Matplotlib's global `rcParams` are not modified.
    """
    columns = min(panel_count, columns)
    row_count = math.ceil(panel_count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * row_count), layout="constrained")
    panels = [figure.add_subplot(row_count, columns, index + 1) for index in range(panel_count)]
    for axes in panels:
        axes.set_prop_cycle(color=COLOR_PALETTE)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.tick_params(labelsize="small", color="0.6")
    return figure, panels


def add_legend(axes: Axes) -> None:
    axes.legend(frameon=False, fontsize="small")


def escape_label(text: object, max_length: int = 48) -> str:
    """Truncate `text` to about `max_length` characters, and escape `$`, which would start mathtext."""
    text = str(text)
    if len(text) > max_length:
        half_length = max_length // 2
        text = f"{text[:half_length]}…{text[-half_length:]}"
    return text.replace("$", r"\$")


def render_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def create_image_summary(tag: str, content: bytes) -> Summary:
    width, height = Image.open(io.BytesIO(content)).size
    image = Summary.Image(width=width, height=height, encoded_image_string=content)
    return Summary(value=[Summary.Value(tag=tag, image=image)])
