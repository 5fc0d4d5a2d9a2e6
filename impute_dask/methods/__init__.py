"""The methods, one to a file. A method is registered by having a file of its name here."""

import pkgutil
from functools import cache
from importlib import import_module

from impute_dask.methods.protocol import Method

DEFAULT = "mice"


@cache
def names() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name for module in modules if not module.ispkg)


def lookup(name: str) -> type[Method]:
    """The class of one of `names()`. Its module, and what that needs, is imported only now."""
    members = vars(import_module(f"{__name__}.{name}")).values()
    classes = (item for item in members if isinstance(item, type) and issubclass(item, Method))
    return next(method for method in classes if getattr(method, "name", None) == name)
