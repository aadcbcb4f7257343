import dataclasses
import doctest
import inspect
import re
import tomllib
from pathlib import Path
from typing import Protocol

import pytest

import nflkit
from tests.helpers.project_paths import PROJECT_ROOT

TUTORIAL = PROJECT_ROOT / "docs/tutorial.md"
EXPORTS = {name: getattr(nflkit, name) for name in nflkit.__all__}
NON_EXCEPTION_NAMES = [
    name
    for name, export in EXPORTS.items()
    if not (inspect.isclass(export) and issubclass(export, Exception))
]
DOCTEST_NAMES = [name for name in EXPORTS if name in NON_EXCEPTION_NAMES or ">>>" in EXPORTS[name].__doc__]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_example(code):
    namespace = {"__name__": "example"}
    exec(code.replace("Trainer(", "Trainer(devices=1, "), namespace)
    return namespace


def collect_examples(language):
    pages = [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]
    return [
        pytest.param(block, id=f"{page.stem}-{index}")
        for page in pages
        if page != TUTORIAL
        for index, block in enumerate(read_code_blocks(page, language))
    ]


@pytest.mark.parametrize("code", collect_examples("python"))
def test_python_example_runs(code):
    run_example(code)


def test_tutorial_lowers_effective_degree_and_certifies():
    namespace = run_example("\n".join(read_code_blocks(TUTORIAL, "python")))
    certificate = namespace["certificate"]
    assert namespace["regularized_degree"] < namespace["baseline_degree"]
    assert certificate.test_error < certificate.bound < certificate.majority_error


@pytest.mark.parametrize("text", collect_examples("yaml"))
def test_recipe_example_is_valid(run_cli, image_directory, text):
    image_directory.rename("my_images")
    Path("example.yaml").write_text(text)
    assert "is valid" in run_cli("recipes", "check", "example.yaml").out


@pytest.mark.parametrize("name", DOCTEST_NAMES)
def test_docstring_example_passes(name):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    # With empty globals, an example has only the names that it imports.
    results = [
        runner.run(test, out=report.append) for test in doctest.DocTestFinder().find(EXPORTS[name], globs={})
    ]
    assert not any(result.failed for result in results), "".join(report)
    assert any(result.attempted for result in results)


def list_docstring_sections(export):
    return re.findall(r"^(\w+):$", inspect.cleandoc(export.__doc__ or ""), re.MULTILINE)


def list_parameters(export):
    if Protocol in getattr(export, "__bases__", ()):
        return []  # A protocol cannot be instantiated, and its signature is a placeholder.
    return list(inspect.signature(export).parameters.values())


@pytest.mark.parametrize("name", NON_EXCEPTION_NAMES)
def test_export_has_example_section(name):
    assert "Examples" in list_docstring_sections(EXPORTS[name])


@pytest.mark.parametrize("name", [name for name in NON_EXCEPTION_NAMES if list_parameters(EXPORTS[name])])
def test_export_has_args_section(name):
    export = EXPORTS[name]
    accepted_sections = {"Args", "Attributes"} if dataclasses.is_dataclass(export) else {"Args"}
    assert accepted_sections & set(list_docstring_sections(export))


@pytest.mark.parametrize("name", NON_EXCEPTION_NAMES)
def test_export_has_no_variadic_keyword_parameter(name):
    kinds = [parameter.kind for parameter in list_parameters(EXPORTS[name])]
    assert inspect.Parameter.VAR_KEYWORD not in kinds


def test_api_reference_lists_each_export_once():
    page = (PROJECT_ROOT / "docs/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: nflkit\.(\w+)$", page, re.MULTILINE)) == sorted(EXPORTS)


def test_documented_layout_matches_import_linter_layers():
    page = (PROJECT_ROOT / "docs/architecture.md").read_text("utf-8")
    listing = re.search(r"```\nnflkit/\n(.*?)```", page, re.DOTALL)[1]
    config = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))
    (contract,) = [
        entry for entry in config["tool"]["importlinter"]["contracts"] if entry["type"] == "layers"
    ]
    assert re.findall(r"^  (\w+)(?:/|\.py)", listing, re.MULTILINE) == contract["layers"][::-1]


def test_internal_links_resolve():
    for page in [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *PROJECT_ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target_path = page.parent / target if target else page
            assert target_path.exists(), (page, target)
            if anchor.startswith("nflkit."):
                assert f"::: {anchor}" in target_path.read_text("utf-8").splitlines(), (page, anchor)
            elif anchor:
                headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
                ], page
