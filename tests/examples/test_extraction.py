from tests.examples.running import flyte_run


def test_notes_become_dataclasses(tmp_path):
    printed = flyte_run("extraction.py", "main", cwd=tmp_path)
    assert "Person(name='Maria', age=34, city='Lisbon')" in printed
    assert "Person(name='Kenji', age=52, city='Osaka')" in printed
