import shutil
import sys
from types import SimpleNamespace

import pytest

from _stoke_command import main
from tests.support import scripts
from tests.support.snippets import snippets


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, with the config of docs/command.md and its model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(scripts.ROOT / "tests/support/jobs/models.py", tmp_path)
    (tmp_path / "run.yaml").write_text(snippets("docs/command.md", "yaml")[0])
    yield tmp_path
    sys.modules.pop("models", None)


@pytest.fixture
def stoke(capsys):
    def stoke(line, *words):
        status = main([*line.split(), *words])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return stoke


@pytest.fixture
def stoke_process(project):
    """For commands that start ranks."""
    (project / "stoke.py").write_text("import sys\nfrom _stoke_command import main\nsys.exit(main())")
    return lambda line, **given: scripts.run(sys.executable, "stoke.py", *line.split(), cwd=project, **given)
