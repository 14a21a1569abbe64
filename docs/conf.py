"""Sphinx's settings for `make docs`. The source folder is the repository, so the README is the
home page, and links work on the site as they do in the repository."""

import re
import shutil
from pathlib import Path

project = html_title = "samerun"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "docs", "docs/**"]
myst_heading_anchors = 3
smartquotes = False
html_theme = "furo"
html_show_copyright = html_copy_source = html_use_index = False
html_theme_options = {"top_of_page_buttons": []}


def add_navigation(app, name, source):
    """Make a part of the sidebar from each row of the README's table of pages."""
    if name != root_doc:
        return
    table = source[0].partition("## Documentation")[2]
    for caption, cell in re.findall(r"(?m)^\| (.+?) \| (\[.+) \|$", table):
        pages = "\n".join(re.findall(r"\]\((.+?)\.md\)", cell))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
