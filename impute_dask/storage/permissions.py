"""Keeps a new local folder from being more readable than the files that it is made from."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from impute_dask.storage.location import Local, Location


def restrict(folder: Location, sources: Iterable[Location]) -> None:
    """Close the folder to its group, or to others, if those cannot read all of the sources."""
    if not isinstance(folder, Local):
        return
    own, above = os.stat(folder.url), set(Path(folder.resolved()).parents)
    files = {Path(source.resolved()) for source in sources if isinstance(source, Local)}
    # A folder above both protects both.
    folders = {
        parent for path in {file.parent for file in files} for parent in (path, *path.parents)
    }
    closed = 0
    for paths, for_group, for_others in (
        (files, stat.S_IRGRP, stat.S_IROTH),
        (folders - above, stat.S_IXGRP, stat.S_IXOTH),
    ):
        for status in (path.stat() for path in paths if path.exists()):
            if not status.st_mode & for_others:
                closed |= stat.S_IRWXO
            if not status.st_mode & (for_group if status.st_gid == own.st_gid else for_others):
                closed |= stat.S_IRWXG
    if own.st_mode & closed and os.geteuid() in (0, own.st_uid):
        os.chmod(folder.url, stat.S_IMODE(own.st_mode) & ~closed)
