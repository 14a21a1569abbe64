"""Text that means something to HTML, typst, Markdown, Jinja, MathJax or a terminal."""

MARKUP = (
    "</script><img src=x onerror=alert(1)><!--\"'&amp; #panic() $x^$ [a](b) `|``` @all {{7*7}} *b*"
)
CONTROLS = "\x1b[31m\x00\u202e\ud800"
