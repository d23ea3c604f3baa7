"""`make test-gpu` on a machine with no network, and with packages of its own."""

import sys
from zipfile import ZipFile

from tests.support import scripts


def metadata(name, version, needs=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    return "\n".join(lines) + "\n"


def test_a_carried_wheel_never_shadows_a_package_that_serves(tmp_path):
    wheels, site, target = (tmp_path / name for name in ("wheels", "site", "target"))
    wheels.mkdir()
    (wheels / "requirements.txt").write_text("launcher\n")
    for name, needs in (("launcher", ["hub>=1", "parser>=2"]), ("hub", []), ("parser", [])):
        with ZipFile(wheels / f"{name}-2-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-2.dist-info/METADATA", metadata(name, 2, needs))
            wheel.writestr(f"{name}-2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-2.dist-info/RECORD", "")
    for name in ("hub", "parser"):
        (site / f"{name}-1.dist-info").mkdir(parents=True)
        (site / f"{name}-1.dist-info/METADATA").write_text(metadata(name, 1))
    scripts.run(sys.executable, "tools/install_wheels.py", wheels, target, env={"PYTHONPATH": str(site)}, cold=True)
    assert sorted(path.name for path in target.glob("*.py")) == ["launcher.py", "parser.py"]
