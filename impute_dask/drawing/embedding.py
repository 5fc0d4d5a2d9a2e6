"""A page's body for a Markdown viewer, which keeps plain HTML but drops styles and inline SVG."""

import re
from base64 import b64encode

from markupsafe import Markup

_SIGNS = {"failed": "✖ ", "warning": "⚠ ", "good": "✔ ", "note": ""}


def as_markdown(body: Markup) -> str:
    """One HTML block without a line break, in which a viewer reads nothing as Markdown.

    Users' text is escaped in `body`, so the patterns meet our own elements only.
    """
    html = re.sub("<svg .*?</svg>", lambda svg: _image(svg[0]), str(body), flags=re.DOTALL)
    html = re.sub(r"\r\n?|\n", "<br>", html)
    html = re.sub(
        r'<div class="notice (\w+)"><b>(.*?)</b>(.*?)</div>',
        lambda notice: f"<p><b>{_SIGNS[notice[1]]}{notice[2]}</b> {notice[3]}</p>",
        html,
    )
    html = html.replace(' class="n">', ' align="right">')
    return f"<div>{html}</div>"


def _image(svg: str) -> str:
    label = re.search(r'aria-label="([^"]*)"', svg)
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<img alt="{label[1] if label else ""}" src="{source}">'
