"""The methods, one to a file. A method is registered by having a file of its name here, or by an
entry point in another package."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from impute_dask.errors import InputError
from impute_dask.methods.protocol import Method

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

DEFAULT = "auto"
ENTRY_POINTS = "impute_dask.methods"


@cache
def built_in() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name for module in modules if not module.ispkg)


@cache
def _plugins() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINTS)


def names() -> list[str]:
    return sorted({*built_in(), *_plugins().names})


def lookup(name: str) -> type[Method]:
    """The class of one of `names()`. Its module, and what that needs, is imported only now.

    A plugin cannot take the name of a built-in method, so installing one changes no recipe.
    """
    if name not in built_in():
        return _plugin(name)
    members = vars(import_module(f"{__name__}.{name}")).values()
    classes = (item for item in members if isinstance(item, type) and issubclass(item, Method))
    return next(method for method in classes if getattr(method, "name", None) == name)


def _plugin(name: str) -> type[Method]:
    point, *rivals = _plugins().select(name=name)
    if rivals:
        raise InputError(
            f"Both {point.value} and {rivals[0].value} add the method {name!r}. Uninstall one."
        )
    try:
        method = point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The method {name!r} cannot be loaded from {point.value} ({error}). Repair or "
            "uninstall its package."
        ) from error
    is_method = isinstance(method, type) and issubclass(method, Method)
    if not is_method or getattr(method, "name", None) != name:
        raise InputError(
            f"{point.value} must be a subclass of Method with name = {name!r}. Correct the class "
            "or its entry point."
        )
    return method
