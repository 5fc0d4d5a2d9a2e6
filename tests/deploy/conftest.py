import shutil
import subprocess

import pytest

from tests.servers import find_program
from tests.support import ROOT


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """A copy of deploy/, with its secrets made."""
    find_program("openssl")
    folder = tmp_path_factory.mktemp("checkout") / "deploy"
    shutil.copytree(ROOT / "deploy", folder, ignore=shutil.ignore_patterns(".env", "tls"))
    subprocess.run(["sh", folder / "make-secrets.sh"], check=True, capture_output=True)
    return folder
