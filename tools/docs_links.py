"""A MkDocs hook that links each public name in the manual to its entry in the reference, and keeps the source plain."""

import re
from pathlib import Path

# Code blocks, headings and links match first, and so stay as they are.
CODE = re.compile(r"^```.*?^```|^#[^\n]*|\[[^\]\n]*\]\([^)]*\)|`([^`\n]+)`", re.DOTALL | re.MULTILINE)
paths: dict[str, str] = {}


def on_config(config):
    for page in Path(config.docs_dir, "reference").glob("*.md"):
        for path in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE):
            paths[path.rpartition(".")[2]] = path


def on_page_markdown(markdown, **_):
    return CODE.sub(lambda found: f"[{found[0]}][{paths[found[1]]}]" if found[1] in paths else found[0], markdown)
