"""Elements in which every string is text. Only `Markup` is taken as markup.

Pages are built by calls, not from templates, whose compiling every run would pay for.
"""

import re

from markupsafe import Markup, escape

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufffe\uffff]")


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` stands for class, and `font_size` for font-size."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{spelt}>{''.join(map(_text, children))}</{name}>")


def join(*children: object) -> Markup:
    return Markup("".join(map(_text, children)))


def _text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.1f}"
    return _NOT_IN_XML.sub("\ufffd", escape(value))
