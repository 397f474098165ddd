"""The examples in the README, the guide and the docstrings run, and the reference is complete."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import imgnorm

ROOT = Path(__file__).parents[1]
OPENING = re.compile(r"```(?:python|pycon)")
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if OPENING.search(page.read_text("utf-8"))
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (imgnorm, imgnorm.nn, imgnorm.distributed)
    for name in module.__all__
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_page(page):
    """Run its blocks in order, in one namespace, and give doctest's report of what differs."""
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(OPENING.findall(text)), "a block is indented or left open"
    namespace, report = {"__name__": "__main__"}, []
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    )
    for block in blocks:
        language, code = block.groups()
        line = text.count("\n", 0, block.start(2))  # so that failures give the page's lines
        if language == "python":
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
        else:
            session = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            assert session.examples, f"the block at line {line} has no >>>"
            session.globs = namespace  # get_doctest would copy it
            runner.run(session, out=report.append, clear_globs=False)
    return "".join(report)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_print_what_it_shows(page):
    if report := run_page(page):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize(("shown", "is_right"), [("6", True), ("7", False)])
def test_blocks_share_their_names_and_a_wrong_output_is_reported(tmp_path, shown, is_right):
    page = tmp_path / "page.md"
    page.write_text(
        f"```python\na = 2\n```\n```pycon\n>>> b = 3\n```\n```pycon\n>>> a * b\n{shown}\n```\n"
    )
    assert (run_page(page) == "") == is_right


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
