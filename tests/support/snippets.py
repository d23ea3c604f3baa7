import os
import re
from unittest.mock import patch

from tests.support.scripts import ROOT


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, **given):
    """Run a page's Python blocks in order, and return the names that they leave."""
    for number, code in enumerate(snippets(page), start=1):
        exec(compile(code, f"{page}, block {number}", "exec"), given)
    return given


def in_folder(folder, function, *args):
    """The ranks serve other tests too, so they get their folder and variables back."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        with patch.dict(os.environ):
            return function(*args)
    finally:
        os.chdir(before)
