import re

from tests.support.scripts import ROOT


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, **given):
    """Run a page's Python blocks in order, and return the names that they leave."""
    for number, code in enumerate(snippets(page), start=1):
        exec(compile(code, f"{page}, block {number}", "exec"), given)
    return given
