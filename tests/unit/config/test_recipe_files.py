import codecs
from pathlib import Path

import pytest

from nflkit.config.recipe import Recipe


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  \r\n").encode(),
        lambda text: f"---\n{text}\n\n".encode(),
    ],
)
def test_recipe_is_independent_of_encoding_and_whitespace(recipe, encode):
    Path("saved.yaml").write_bytes(encode(recipe.read_text()))
    assert Recipe.read("saved.yaml").resolve_stages() == Recipe.read(recipe).resolve_stages()
