"""Runs the code in docs/migrating.md."""

import re

import pytest

from tests.examples.running import ROOT, flyte_run, pyflyte_run

PAGE = (ROOT / "docs/migrating.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
OLD_IMPORT, NEW_IMPORT = re.search(r"```diff\n-(.*)\n\+(.*)\n```", PAGE).groups()

MY_MODEL = """
def load_model():
    print("LOADED")
    return lambda texts: [text.upper() + str(min(len(texts), 2)) for text in texts]
"""


@pytest.mark.parametrize(
    ("name", "import_changed", "loads"),
    [
        ("flyte_before", False, 1),
        ("flyte_before", True, 1),
        ("flyte_after", False, 1),
        ("flytekit_before", False, 2),
        ("flytekit_before", True, 2),
        ("flytekit_after", False, 1),
    ],
)
def test_each_version_gives_the_same_answers_in_batches(name, import_changed, loads, tmp_path):
    code = FILES[name]
    if import_changed:
        assert OLD_IMPORT in code
        code = code.replace(OLD_IMPORT, NEW_IMPORT)
    (tmp_path / "my_model.py").write_text(MY_MODEL)
    (tmp_path / "pipeline.py").write_text(code)

    command = pyflyte_run if name.startswith("flytekit") else flyte_run
    printed = command(tmp_path / "pipeline.py", "main", cwd=tmp_path)

    assert "[['A2', 'B2'], ['C2', 'D2']]" in printed
    assert printed.count("LOADED") == loads
