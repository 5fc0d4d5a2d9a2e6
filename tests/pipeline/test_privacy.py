"""What must stay out of an output, and out of others' reach."""

import os
import stat

import numpy as np
import pytest

import impute_dask as imp
from tests.support import snapshot, write


def test_a_model_holds_no_identifiers_or_text_that_it_does_not_use(run):
    emails, patients = [f"p{i}@example.test" for i in range(500)], np.arange(500) + 123_450_000
    ran = run({"email": emails, "patient_id": patients, "x": [None, *range(499)]}, method="mean")
    stored = (ran.output / "model/model.json").read_bytes()
    stored += b"".join(a.tobytes() for a in np.load(ran.output / "model/arrays.npz").values())
    assert not any(mark in stored for mark in (b"@example", b"12345", patients[7].tobytes()))


def test_a_warning_quotes_no_rare_value(house):
    house.first_night()
    house.land(5, c=["jane@example.test", *["z"] * 9, *["a", "b"] * 95])
    (finding,) = house.night().manifest["checks"]
    assert finding["message"] == "In 10 cells, 'c' has new categories: 'z'."
    metadata = (
        content for path, content in snapshot(house.output).items() if not path.startswith("data/")
    )
    assert not any(b"jane" in content for content in metadata)


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [(0o644, 0o755, 0o755), (0o600, 0o755, 0o700), (0o644, 0o700, 0o700), (0o640, 0o755, 0o750)],
)
def test_an_output_is_no_more_readable_than_its_input(tmp_path, file, folder, expected):
    umask = os.umask(0o022)
    try:
        write(tmp_path / "in/k=1/a.parquet", {"x": [1, None]}).chmod(file)
        (tmp_path / "in").chmod(folder)
        imp.run(tmp_path / "in", tmp_path / "out", method="mean")
        imp.fit(tmp_path / "in", tmp_path / "model", method="mean")
        imp.restore(tmp_path / "out", tmp_path / "restored")
    finally:
        os.umask(umask)
    modes = {stat.S_IMODE((tmp_path / n).stat().st_mode) for n in ("out", "model", "restored")}
    assert modes == {expected}


def test_a_token_as_the_user_of_a_url_is_refused_unrepeated(tmp_path):
    with pytest.raises(imp.InputError, match="holds credentials") as refusal:
        imp.run("http://t0k3n@127.0.0.1:9/a.parquet", tmp_path / "out")
    assert "t0k3n" not in str(refusal.value)
