import numpy as np
from hostile import CONTROLS, MARKUP
from markdown_it import MarkdownIt
from models import Net, train

import samerun


def tokens(text):
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        yield from [token, *(token.children or ())]


def described(folder, value):
    with samerun.record(folder() / "`@all`") as run:
        run.describe(config={MARKUP: value, "text": f"a\n```\n{value}", "ends": f"{value}\\"})
        samerun.log(MARKUP, value)
    return run.path


def test_the_comment_names_the_culprit(cli, watched):
    faulty = Net()
    faulty.blocks[1].norm.eps = 1e-2
    runs = watched(Net(), train), watched(faulty, train)

    done = cli("diff", *runs, "--markdown")

    assert done.returncode == 1
    assert done.stdout.startswith("### samerun: different\n")
    assert "in blocks.1.norm (LayerNorm)" in done.stdout
    assert "| `blocks.1.norm.eps` | `1e-05` | `0.01` |" in done.stdout
    assert cli("diff", *runs, "--markdown", "--json").returncode == 2


def test_markup_stays_in_code(folder):
    comparison = samerun.compare(described(folder, MARKUP), described(folder, CONTROLS))
    parsed = list(tokens(samerun.render_markdown(comparison)))

    outside = "".join(t.content for t in parsed if t.type.startswith(("text", "html")))
    assert not any(part in outside for part in ("img", "@all", "panic", "\x1b"))
    assert MARKUP in [token.content for token in parsed if token.type == "code_inline"]
    assert not {"link_open", "image", "em_open"} & {token.type for token in parsed}
    assert "<img" not in comparison._repr_html_()
    assert "&lt;img" in comparison._repr_html_()


def test_a_comment_fits_on_github(logged, tmp_path):
    runs = (logged({"\x00" * 500 + str(n): np.ones(2) * m for n in range(999)}) for m in (1, 2))
    samerun.compare(*runs).save(tmp_path / "comment.md")

    text = (tmp_path / "comment.md").read_text()
    assert len(text) < 65_536
    assert "of 999" in text
