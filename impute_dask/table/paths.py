"""The order of a dataset's files, as far as their paths tell it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impute_dask.table import ordering
from impute_dask.table.hashing import seed_of

HIVE_NULL, NULL_WORD = HIVE_NULLS = "__HIVE_DEFAULT_PARTITION__", "NULL"
"""The second is missing among numbers and dates, and may be a word among other words."""

_DIGITS = re.compile(r"([0-9]+)")
_EXTENSION = re.compile(r"(\.[a-z]\w*)?\.(parquet|parq|pq)$", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d]\D*[_ .-]")
_SORTS_NATURALLY = re.compile(r"\d{1,7}|(19|20)\d\d-?[01]\d-?[0-3]\d(\D[^mM]*)?")
_RANDOM = re.compile(
    r"(?<![0-9a-z])(tid-\d+-)?"
    r"([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[0-9a-f]*[a-f]\d)[0-9a-f]{8,})(?![0-9a-z])",
    re.IGNORECASE,
)
"""A UUID, with the task id that Databricks puts before it, or a hash in hexadecimal."""

_Name = tuple[int, str]
"""A folder's or a file's name, after its depth."""


def natural_key(path: str) -> tuple[list[tuple[str | int, ...]], str]:
    """A sort key that puts part-2 before part-10, and month=9 before month=10."""
    return list(map(_words_and_numbers, path.split("/"))), path


def sorted_paths(paths: Iterable[str]) -> list[str]:
    """In natural order, but names that spell numbers, dates, months or weekdays by their value."""
    paths = list(paths)
    ranked, _ = _read_names(paths)
    if not ranked:
        return sorted(paths, key=natural_key)

    def key(path: str) -> tuple[object, str]:
        return natural_key("/".join(ranked.get(n, n[1]) for n in enumerate(path.split("/"))))[
            0
        ], path

    return sorted(paths, key=key)


def unordered(paths: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """For each depth at which names do not tell their order: why, and two hashes for each path.

    The order of two paths is unknown if their first hashes are equal and their second ones differ.
    """
    _, ambiguities = _read_names(paths)
    levels = [path.split("/") for path in paths]
    for depth in range(max(map(len, levels), default=0)):
        reason, branches = None, []
        first: dict[tuple[str, ...], tuple[str, str]] = {}
        for path, names in zip(paths, levels, strict=True):
            name = "".join(names[depth : depth + 1])
            if ambiguity := ambiguities.get((depth, name)):
                before, token = "", name
            elif match := _RANDOM.search(name):
                before, token = name[: match.start()], match[0]
            else:
                before, token = name, ""
            other, other_token = first.setdefault(stem := (*names[:depth], before), (path, token))
            if other_token != token:
                reason = reason or ambiguity or f"{other} and {path} have random names"
            branches.append((seed_of(*stem), seed_of(token)))
        if reason:
            yield reason, np.array(branches, np.uint64)


def without_extension(path: str) -> str:
    return _EXTENSION.sub("", path)


def split_names(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The label and the value of names of one depth: day=3 and sales_3.parquet have the value 3."""
    stems = {name: without_extension(name) for name in names}
    plain = [stem for stem in stems.values() if "=" not in stem]
    before = _common_words(plain)
    after = _common_words([stem[before:][::-1] for stem in plain])
    split = {}
    for name, stem in stems.items():
        start, end = (stem.rfind("=") + 1, None) if "=" in stem else (before, len(stem) - after)
        split[name] = stem[:start], unquote(stem[start:end])
    return split


@lru_cache(maxsize=16)
def readings_of_names(texts: tuple[str, ...]) -> list[str]:
    """Names such as part-1, part-2 and part-final are in natural order despite the odd one."""
    try:
        return ordering.readings_of(pa.array(texts, pa.string()))
    except ordering.ParseError:
        natural = [t for t in texts if _SORTS_NATURALLY.fullmatch(t.replace(".", "", 1))]
        if 2 * len(natural) >= len(texts):
            return [ordering.TEXT]
        raise


def _common_words(texts: Sequence[str]) -> int:
    """The length of the words that they all begin with, up to a separator."""
    common = _WORDS.match(os.path.commonprefix(texts))  # noqa: RUF071 (by letters, as meant)
    return common.end() if common else 0


def _read_names(paths: Iterable[str]) -> tuple[dict[_Name, str], dict[_Name, str]]:
    """Stand-ins that sort naturally for the names that do not, and why others have none."""
    by_depth = defaultdict[int, set[str]](set)
    for depth, name in {pair for path in paths for pair in enumerate(path.split("/"))}:
        by_depth[depth].add(name)
    siblings = defaultdict[tuple[int, str], dict[str, str]](dict)
    for depth, names in by_depth.items():
        for name, (label, value) in split_names(sorted(names)).items():
            if value not in HIVE_NULLS:
                siblings[depth, label][name] = value
    ranked, ambiguities = dict[_Name, str](), dict[_Name, str]()
    for (depth, label), values in siblings.items():
        texts = tuple(values.values())
        if (
            len(texts) < 2
            or all(map(_SORTS_NATURALLY.fullmatch, texts))
            or _RANDOM.search(texts[0])
        ):
            continue
        array = pa.array(texts)
        try:
            readings = readings_of_names(texts)
            ambiguity = ordering.disagreement(array, readings)
        except ordering.ParseError as error:
            ambiguity = str(error)
        if ambiguity:
            ambiguities |= {(depth, name): f"among their names, {ambiguity}" for name in values}
        elif readings != [ordering.TEXT] and (readings != ["numbers"] or label.endswith("=")):
            ranks = pc.rank(ordering.read(array, readings[0])).to_pylist()
            ranked |= {(depth, n): f"{label}{rank}" for n, rank in zip(values, ranks, strict=True)}
    return ranked, ambiguities


@lru_cache(maxsize=1024)
def _words_and_numbers(name: str) -> tuple[str | int, ...]:
    parts = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts)
