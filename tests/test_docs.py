"""The examples in the README, the guide and the docstrings run, and the reference is complete."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import imgnorm

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (imgnorm, imgnorm.nn, imgnorm.distributed)
    for name in module.__all__
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page):
    text = page.read_text("utf-8")
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or left open"
    namespace = {"__name__": "__main__"}
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so tracebacks give the page's lines
        exec(compile(padding + block[1], str(page), "exec"), namespace)


def public_docstrings():
    """By __all__, because doctest's own search goes by __module__, which is rewritten."""
    for name, value in PUBLIC.items():
        yield name, value.__doc__
        for base in value.__mro__ if inspect.isclass(value) else ():
            if base.__module__.startswith("imgnorm"):
                for method, function in vars(base).items():
                    if not method.startswith("_") and inspect.isroutine(function):
                        yield f"{name}.{method}", function.__doc__


def test_every_example_in_a_docstring_gives_what_it_shows():
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False)
    names = {text: name for name, text in public_docstrings() if text}
    for text, name in names.items():
        runner.run(parser.get_doctest(text, {}, name, None, None))
    sources = [path.read_text("utf-8") for path in Path(imgnorm.__file__).parent.rglob("*.py")]
    n_written = sum(len(re.findall(r"^ *>>> ", source, re.MULTILINE)) for source in sources)
    assert runner.failures == 0
    assert runner.tries == n_written >= 90


def test_the_reference_lists_every_public_name_once():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    assert sorted(re.findall(r"^\.\. auto\w+:: (\S+)", text, re.MULTILINE)) == sorted(PUBLIC)
