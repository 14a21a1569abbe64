"""Results in a notebook: fragments with no script, and no style that could reach other cells."""

from samerun.comparison.result import Comparison
from samerun.core.description import Setup
from samerun.report.diff.summary import summarise
from samerun.report.health.text import render_health
from samerun.report.objects import object_tables
from samerun.report.templating import render
from samerun.symptoms.result import Health


def render_html(setup: Setup | Comparison | Health) -> str:
    """Return the HTML that a notebook shows for a result. For a whole page, use `save_report`.

    Args:
        setup: A `Setup`, shown as a folding table for each object, or a `Comparison` or `Health`,
            shown as its summary.

    Example:
        >>> html = samerun.render_html(samerun.describe({"learning_rate": 0.125}))
        >>> "<details" in html, "learning_rate" in html, "0.125" in html
        (True, True, True)
    """
    if isinstance(setup, Health):
        return render("notebook_health.html", text=render_health(setup), status=setup.exit_status)
    if isinstance(setup, Comparison):
        return render("notebook_comparison.html", summary=summarise(setup, 20, 200))
    return render("notebook_setup.html", tables=object_tables(setup), roots=setup.roots)
