from tests.examples.running import flyte_run


def test_the_passage_that_answers_the_query_comes_first(tmp_path):
    printed = flyte_run("search.py", "main", "--query", "What makes dough rise?", cwd=tmp_path)
    assert "1. Bread rises because yeast" in printed
    assert "\n3. " in printed
