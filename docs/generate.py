"""Writes the method reference from the methods themselves: python docs/generate.py"""

from pathlib import Path

from impute_dask import methods
from impute_dask.methods.protocol.reference import describe

PAGE = Path(__file__).with_name("methods.md")
SHARED = ("columns", "where", "indicator", "by", "predictors")


def page() -> str:
    described = [describe(methods.lookup(name)) for name in methods.built_in()]
    lines = [
        "<!-- Written by docs/generate.py. Edit the methods, not this page. -->",
        "# Methods",
        "",
        "`impute-dask methods NAME` shows the same in a terminal. See also [which to choose]"
        "(choosing.md) and the [options of every step](recipes.md#options-of-every-step).",
        "",
        "| Method | What it does |",
        "|---|---|",
        *(f"| [`{m['name']}`](#{m['name']}) | {m['summary']} |" for m in described),
    ]
    for method in described:
        lines += ["", f"## {method['name']}", "", f"{method['summary']} {method['details']}"]
        if own := [option for option in method["options"] if option["name"] not in SHARED]:
            lines += ["", "| Option | Default | Meaning |", "|---|---|---|"]
        for option in own:
            choices = f" One of: {', '.join(option['choices'])}." if option["choices"] else ""
            cells = f"`{option['name']}`", option["default"], option["description"] + choices
            lines.append(f"| {' | '.join(cells)} |")
        names = {option["name"] for option in method["options"]}
        lines += ["", f"Also takes {', '.join(f'`{name}`' for name in SHARED if name in names)}."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
