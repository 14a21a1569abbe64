"""Writing a report, in the format that its file's name asks for."""

import os
from pathlib import Path

from samerun.comparison.result import Comparison
from samerun.core.description import Setup
from samerun.core.errors import OccupiedError, UsageError, require
from samerun.core.run import Run
from samerun.storage.documents import replacing
from samerun.symptoms.result import Health

Subject = Comparison | Health | Setup | Run

_FORMATS = {
    Health: (".html", ".json"),
    Comparison: (".html", ".md", ".json"),
    Setup: (".html", ".pdf", ".json"),
    Run: (".html", ".pdf"),
}


def save_report(subject: Subject, path: str | os.PathLike[str]) -> None:
    """Write a report to a file. If that fails, a file that is already there stays as it was.

    Args:
        subject: What `compare`, `health`, `describe` or `load` returned.
        path: The file, whose suffix picks the format. A `Comparison` takes `.html`, `.md` or
            `.json`, a `Setup` takes `.html`, `.pdf` or `.json`, and a `Run` takes `.html` or
            `.pdf`. A `Health` takes `.html` or `.json`. PDF needs the `pdf` extra.

    Example:
        >>> from pathlib import Path
        >>> for path, loss in [("runs/a", 0.25), ("runs/b", 0.5)]:
        ...     with samerun.record(path):
        ...         samerun.log("loss", loss)
        >>> samerun.save_report(samerun.compare("runs/a", "runs/b"), "diff.md")
        >>> Path("diff.md").read_text().splitlines()[0]
        '### samerun: different'
    """
    formats = next((known for kind, known in _FORMATS.items() if isinstance(subject, kind)), None)
    if formats is None:
        raise UsageError(
            "a report shows a Health, a Comparison, a Setup or a Run, "
            f"not a {type(subject).__name__}"
        )
    suffix = Path(path).suffix.lower()
    suffix = ".html" if suffix == ".htm" else suffix
    if suffix not in formats:
        raise UsageError(f"{path} must end in {', '.join(formats[:-1])} or {formats[-1]}")
    write_report(subject, Path(path), suffix)


def check_target(path: Path) -> None:
    """Raise now, before any long work, if a report cannot go to `path`."""
    if path.exists() and not path.is_file():
        raise OccupiedError(f"{path} is not a file; a report needs one")
    if not (folder := next(p for p in path.absolute().parents if p.exists())).is_dir():
        raise OccupiedError(f"{path} cannot be written: {folder} is a file")


def write_report(subject: Subject, path: Path, suffix: str) -> None:
    """Write the format that `suffix` names, whatever the file is called."""
    check_target(path)
    content = _render(subject, suffix)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path.resolve()) as temporary:
            temporary.write_bytes(content if isinstance(content, bytes) else content.encode())
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from error


def _render(subject: Subject, suffix: str) -> str | bytes:
    """matplotlib and typst load only for the formats that need them."""
    if suffix == ".json" and not isinstance(subject, Run):
        return subject.to_json()
    if isinstance(subject, Health):
        from samerun.report.health.page import render_health_page

        return render_health_page(subject)
    if isinstance(subject, Comparison) and suffix == ".md":
        from samerun.report.diff.markdown import render_markdown

        return render_markdown(subject)
    if isinstance(subject, Comparison):
        from samerun.report.diff.page import render_diff_page

        return render_diff_page(subject)
    from samerun.report.charts import themed
    from samerun.report.run.overview import overview
    from samerun.report.run.pdf import render_pdf
    from samerun.report.templating import render

    if suffix == ".pdf":
        require("typst", "pdf")
        return render_pdf(overview(subject))
    return render("run.html", overview=overview(subject), themed=themed)
