"""Unpack those of the collected wheels that this Python lacks: `install_wheels.py WHEELS TARGET`.

A package that it has stays in use, since its other packages may refuse a newer one.
"""

import json
import subprocess
import sys


def main(wheels, target):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
    plan = [*pip, "--dry-run", "--report", "-", "--find-links", wheels, "-r", f"{wheels}/requirements.txt"]
    report = json.loads(subprocess.run(plan, check=True, stdout=subprocess.PIPE).stdout)
    if missing := [entry["download_info"]["url"] for entry in report["install"]]:
        subprocess.run([*pip, "--no-deps", "--no-compile", "--target", target, *missing], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
