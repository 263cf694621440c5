import csv
import re

from tests.examples.running import flyte_run

REVIEWS = """id,title,body
007,Great kettle,"It boils fast, and it is quiet."
008,Broken lamp,The lamp arrived in pieces.
009,,
010,Good boots,These boots kept my feet dry all winter.
"""


def test_each_review_gets_its_summary_or_its_error(tmp_path):
    (tmp_path / "reviews.csv").write_text(REVIEWS)
    arguments = "--reviews", "reviews.csv", "--shard_rows", "2", "--max_tokens", "20"
    printed = flyte_run("whole_dataset.py", "main", *arguments, cwd=tmp_path)

    with open(re.search(r"Wrote (\S+)", printed)[1], newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["007", "008", "009", "010"]
    assert [row["error"] for row in rows] == ["", "", "line 4: every column of the template is empty", ""]
    for row, word in zip([*rows[:2], rows[3]], ["kettle", "lamp", "boots"], strict=True):
        assert word in row["output"].lower()
        assert row["finish_reason"] in ("stop", "length")
