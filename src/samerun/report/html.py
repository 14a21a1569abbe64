"""A setup as HTML, for notebooks."""

from html import escape

from samerun.report.setup_text import rows, shown
from samerun.store.description import Setup


def render_html(setup: Setup) -> str:
    """Return a fragment with one folding table for each object."""
    parts = []
    for table in setup.tables:
        cells = "".join(
            f"<tr><th>{escape(name)}</th><td><pre>{escape(shown(value))}</pre></td></tr>"
            for name, value in rows(table)
        )
        title = f"<b>{escape(table.id)}</b> {escape(table.type)}"
        opened = " open" if table.id in setup.roots else ""
        parts.append(f"<details{opened}><summary>{title}</summary><table>{cells}</table></details>")
    return f"<div>{''.join(parts)}</div>"
