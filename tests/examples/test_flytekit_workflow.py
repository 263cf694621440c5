from tests.examples.running import pyflyte_run


def test_mapped_tasks_answer_another_tasks_questions_with_one_load(tmp_path):
    printed = pyflyte_run("flytekit_workflow.py", "quiz", cwd=tmp_path)

    assert printed.index("Paris") < printed.index("Tokyo") < printed.index("Rome")
    assert printed.count("Loading weights:   0%|          | 0/") == 1
