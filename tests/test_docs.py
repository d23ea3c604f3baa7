"""The snippets of the pages for those who move here."""

import pytest

from tests.support.logs import logged
from tests.support.snippets import run_page


def test_from_the_model_zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/from-model-zoo.md", __name__="page")
    logs = names["trainer"].log_dir
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "checkpoint_3.ckpt",
        "checkpoint_6.ckpt",
    ]
    assert logged(logs, "lr/0") == pytest.approx({1: 0.00325, 3: 0.00775, 5: 0.01})
    assert [list(logged(logs, key)) for key in ("loss", "scores/mean", "val_loss")] == [[1, 3, 5], [1, 3, 5], [2, 5]]
    assert names["shapes"] == {"ids": [(2,)], "text": "ab"}
