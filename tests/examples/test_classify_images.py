import re
import shutil

from matplotlib import cbook

from tests.examples.running import flyte_run


def test_it_labels_photos_in_shared_batches_and_skips_what_is_no_image(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number in range(6):
        shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), photos / f"officer{number}.jpg")
    (photos / "notes.txt").write_text("no image")

    printed = flyte_run("classify_images.py", "main", "--photos", photos, cwd=tmp_path)

    assert len(re.findall(r"officer\d\.jpg: military uniform", printed)) == 6
    assert "notes.txt: skipped (not an image)" in printed
    assert int(re.search(r"6 images in (\d) batches", printed)[1]) < 6
