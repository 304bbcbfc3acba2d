"""The tutorial's own commands, with orch installed from a wheel, outside the checkout."""

import json
import os
import re
import shutil
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.commands import ORCH, Shell

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_command_works_and_the_two_hashes_are_the_same(tmp_path, horovod):
    Shell(ROOT).run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    (folder := tmp_path / "empty").mkdir()
    path = f"{Path(ORCH).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
    train, dashboard, kill, compare, predict, script = blocks

    with Shell(folder, PATH=path, PYTHONPATH=str(tmp_path / "site")) as shell:

        def run(block):
            return shell.run("bash", "-e", "-c", block)

        where = run("python -c 'import workers; print(workers.__file__)'").stdout
        assert where.startswith(str(tmp_path))
        run(train)
        server = shell.start("bash", "-c", dashboard)
        url = re.search(r"http://\S+", server.stdout.readline())[0]
        said = run(kill).stderr
        assert "lost worker 1" in said and "1 worker from step" in said

        with urllib.request.urlopen(f"{url}api/runs", timeout=60) as response:
            assert len(json.load(response)["runs"]) == 2
        calm, rough = run(compare).stdout.splitlines()
        assert calm == rough and re.search("[0-9a-f]{64}", calm)
        run(predict)
        assert len((folder / "predictions.csv").read_text().splitlines()) == 1 + 1797
        assert "best accuracy on held-out digits: 0.9" in run(script).stdout
