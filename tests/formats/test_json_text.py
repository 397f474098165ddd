import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgnorm import ZNormalizer, save
from imgnorm._estimators import persistence
from imgnorm._formats.json_text import read_json


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("json") / "norm.json"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_encoding_changes_neither_values_nor_line_numbers(path, encoding, mark, newline):
    path.write_bytes(f'{mark}{{{newline}"é": [0.1, 2]{newline}}}'.encode(encoding))
    assert read_json(path) == {"é": [0.1, 2]}
    path.write_bytes(f'{mark}{{{newline}"é": 1,{newline}"b": ?}}'.encode(encoding))
    with pytest.raises(ValueError, match=r"'\?}'" if newline == "\r" else "line 3, column 6"):
        read_json(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1,\n"a": 2}', "'a' appears twice"),
        (b'[{"a": {"b": 1},\n"\\u0061"\n: 2}]', "'a' appears twice"),
        (b"[1,\nNaN]", "NaN is not a finite"),
        (b"[1,\n-Infinity]", "-Infinity is not a finite"),
        (b"[1,\n1e999]", "1e999 is not a finite"),
        pytest.param(b"9" * 5000, "not a finite", id="long integer"),
        pytest.param(b"[" * 100_000, "levels deep", id="deep"),
        (b'{"a": 1,}', "line 1.*trailing commas"),
        (b'{"a\\x": 1}', "line 1.*escape"),
        (b'{"a":\n[1, 2', "line 2.*ends too early"),
        (b" \n", "empty"),
        (b'{"a": 1}\n{"a": 1}\n', "line 2.*Extra data"),
        (b'{\n"caf\xe9": 1}', "save it as UTF-8"),
    ],
)
def test_refusal_names_the_file_and_the_cause(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"norm.json.*{message}"):
        read_json(path)


def test_file_past_the_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(2**30 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="norm.json as JSON.*limit of 1,073,741,824 bytes"):
            read_json(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


def test_nothing_past_the_limit_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(persistence, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="joblib"):
        save(ZNormalizer(), tmp_path / "norm.json")
    assert not list(tmp_path.iterdir())


TRICKY_TEXT = st.lists(st.sampled_from([*'a"\\:[{}]\n', "NaN", "1e999"])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TRICKY_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner),
    max_leaves=10,
)


@given(VALUES)
def test_text_in_strings_is_not_taken_for_structure(path, value):
    path.write_text(json.dumps([value, value]))
    assert read_json(path) == [value, value]
