"""`orch init`: copy a job or cluster template into a folder."""

from __future__ import annotations

import shlex
from importlib import metadata
from pathlib import Path

import click

import orchestrator
from orchestrator.cli.output import say
from orchestrator.errors import JobError, nearest
from orchestrator.storage.store import DiskStore

_PACKAGE = Path(orchestrator.__file__).parent


@click.command()
@click.argument("template")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(template: str, folder: Path) -> None:
    """Write a job that is ready to run, or the files that start a cluster.

    A job's TEMPLATE is digits, fashion_mnist, fine_tune, tabular, gan, autoencoder, shufflenet,
    detect, speech, sparse, mixture, hmm, movielens, retrieval, simclr, pronounce, experts,
    multimodal, cartpole or atari. A cluster's is own-machines, aws, gcp or kuberay.
    """
    jobs = {
        path.parent.name: path.parent
        for path in _template_folder("templates", "examples").glob("*/job.yaml")
    }
    clusters = {path.stem: path for path in _template_folder("clusters", "cluster").glob("*.yaml")}
    if template in jobs:
        files = {
            path.name: path.read_bytes() for path in jobs[template].iterdir() if path.is_file()
        }
        steps = []
        if "prepare.py" in files:
            steps.append(f"python {shlex.quote(str(folder / 'prepare.py'))}")
        steps.append(f"orch submit {shlex.quote(str(folder / 'job.yaml'))}")
        advice = f"Train it with: {' && '.join(steps)}"
    elif template in clusters:
        from orchestrator.runtime import checkup

        files = {"cluster.yaml": clusters[template].read_bytes()} | _build_wheel()
        files["dist/constraints.txt"] = checkup.node_constraints().encode()
        if template == "kuberay":
            files["Dockerfile"] = clusters[template].with_name("Dockerfile").read_bytes()
        if template == "aws":
            files["roles.yaml"] = (clusters[template].with_name("aws") / "roles.yaml").read_bytes()
        advice = f"The top of {folder / 'cluster.yaml'} says what to fill in, and how to start it."
    else:
        names = [*sorted(jobs), *sorted(clusters)]
        raise JobError(f"there is no template {template!r}. {nearest(template, names)}")
    if taken := [name for name in sorted(files) if (folder / name).exists()]:
        raise JobError(f"{folder / taken[0]} already exists. Choose another folder.")
    for name, data in files.items():
        DiskStore(str(folder)).write(name, data, durable=False)
    say(f"Wrote {folder if folder.name else folder.resolve()}. {advice}")


def _template_folder(in_wheel: str, in_checkout: str) -> Path:
    """Templates are inside the package in an installed wheel, and beside it in a checkout."""
    return _PACKAGE / in_wheel if (_PACKAGE / in_wheel).is_dir() else _PACKAGE.parent / in_checkout


def _build_wheel() -> dict[str, bytes]:
    """Build a wheel of the orch that is running, for the cluster's nodes to install."""
    import tempfile

    from wheel.wheelfile import WheelFile

    installed = metadata.distribution("orch")
    stem = f"orch-{installed.version}"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"{stem}-py3-none-any.whl")
        with WheelFile(path, "w") as wheel:
            for package in _PACKAGE, _PACKAGE.with_name("workers"):
                for file in sorted(package.rglob("*")):
                    if file.is_file() and "__pycache__" not in file.parts:
                        wheel.writestr(str(file.relative_to(_PACKAGE.parent)), file.read_bytes())
            for name in "METADATA", "WHEEL", "entry_points.txt":
                wheel.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
        return {f"dist/{path.name}": path.read_bytes()}
