"""The example scripts, the notebooks and the code in the documentation all run."""

import ast
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
NON_PYTHON_LANGUAGES = {"", "sh", "text", "math", "toml", "json", "r", "bibtex", "mermaid"}
PYTHON_NODES = (ast.Import, ast.ImportFrom, ast.Call, ast.Assign, ast.FunctionDef, ast.ClassDef)


def list_file_cases(pattern):
    """Return a test case for each file that matches `pattern`; grid files need pandapower."""
    paths = sorted(ROOT.glob(pattern))
    assert paths, f"No file matches {pattern}."
    return [
        pytest.param(path, id=path.stem, marks=[pytest.mark.pandapower] * ("grid" in path.stem))
        for path in paths
    ]


def is_python_code(source):
    """Return whether `source` is an interpreter session, or parses as Python statements."""
    if re.search(r"^\s*>>> ", source, flags=re.MULTILINE):
        return True
    try:
        return any(isinstance(node, PYTHON_NODES) for node in ast.walk(ast.parse(source)))
    except SyntaxError:
        return False


def extract_python_blocks(markdown):
    """Return the blocks fenced as `python`; raise ValueError if any other block may be Python."""
    blocks = []
    for token in MarkdownIt().parse(markdown):
        if token.type == "html_block" and re.search(r"<pre|```|~~~", token.content):
            raise ValueError(f"Line {token.map[0] + 1}: code inside HTML does not run.")
        if token.type not in ("fence", "code_block"):
            continue
        language = token.info.strip()
        if language == "python":
            blocks.append(token.content)
        elif language not in NON_PYTHON_LANGUAGES or (
            # R, TOML and formulas can be valid Python syntax.
            language in ("", "sh", "text") and is_python_code(token.content)
        ):
            raise ValueError(
                f"Line {token.map[0] + 1}: a block fenced as {language!r} does not run. "
                "Fence Python as 'python', or add the language to NON_PYTHON_LANGUAGES."
            )
    return blocks


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", list_file_cases("models/*.py"))
def test_gallery_entry_runs_and_prints(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert output and "NOT CONVERGE" not in output


@pytest.mark.parametrize("path", list_file_cases("notebooks/*.ipynb"))
def test_notebook_is_stored_with_output_and_runs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.output_type == "error" for output in outputs)
    # One process for all notebooks, so that each kernel is compiled once.
    namespace = {"__name__": "__main__", "display": repr}
    for cell in cells:
        exec(compile(cell.source, path.name, "exec"), namespace)


@pytest.mark.parametrize("path", list_file_cases("README.md") + list_file_cases("docs/**/*.md"))
def test_documented_code_runs_and_links_resolve(path):
    text, namespace = path.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (path.parent / target).exists(), target
    for block in extract_python_blocks(text):
        exec(compile(block, path.name, "exec"), namespace)


@pytest.mark.parametrize(
    "markdown",
    [
        "```py\nf()\n```",
        "```Python\nf()\n```",
        "```python3\nf()\n```",
        "```python skip\nf()\n```",
        "```pycon\n>>> f()\n```",
        "```\nimport os\n```",
        "```text\n>>> f()\n```",
        "```sh\nx = f()\n```",
        "Indented:\n\n    f()\n",
        "<pre>\nf()\n</pre>",
        "<!--\n```python\nf()\n```\n-->",
    ],
)
def test_python_that_would_not_run_is_rejected(markdown):
    with pytest.raises(ValueError, match="does not run"):
        extract_python_blocks(markdown)


def test_every_form_of_python_fence_is_extracted():
    markdown = (
        "~~~python\nf()\n~~~\n\n- item\n\n  ```python\n  g()\n  ```\n\n```sh\n./run test\n```"
    )
    assert extract_python_blocks(markdown) == ["f()\n", "g()\n"]
