import ast
import inspect

from nflkit.models.decoder_size import DECODER_MODULES


def test_decoder_modules_include_all_their_imports():
    allowed_modules = {module.__name__ for module in DECODER_MODULES} | {"nflkit.exceptions"}
    for module in DECODER_MODULES:
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nflkit"):
                for alias in node.names:
                    assert {node.module, f"{node.module}.{alias.name}"} & allowed_modules, module.__name__
