"""Build deploy/Dockerfile with no container registry, and with no network in the build."""

import platform
import shutil
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import docker
import docker.errors

from chaos.clusters.base import ClusterError
from chaos.clusters.processes import CHECKOUT
from chaos.clusters.tools import cache_directory, run

_BASE_IMAGE = "leveret-base"
IMAGE = "leveret-chaos"
_SOURCES = ("broker", "cluster", "raft", "storage", "deploy")
_FILES = ("pyproject.toml", "README.md", ".dockerignore")


def prepare_base() -> Path:
    """A tar of this machine's Debian release with Python, made once. Needs the network."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "stable")
    archive = cache_directory() / f"leveret-base-{release}.tar"
    if not archive.exists():
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
            root, partial = Path(scratch, "root"), Path(scratch, "base.tar")
            packages = "--include=python3,python3-venv"
            run("debootstrap", "--variant=minbase", packages, release, root, _mirror_of(release))
            run("tar", "-C", root, "--exclude=*.deb", "-cf", partial, ".")
            partial.replace(archive)
    return archive


def prepare_context(context: Path, base: Path) -> None:
    """Copy the sources, and download wheels for the base's Python. Needs the network."""
    for name in _SOURCES:
        shutil.copytree(CHECKOUT / name, context / name)
    for name in _FILES:
        shutil.copy(CHECKOUT / name, context)
    project = tomllib.loads((context / "pyproject.toml").read_text())
    with tarfile.open(base) as archive:
        version = archive.getmember("./usr/bin/python3").linkname.removeprefix("python")
    run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--dest", context / "wheels"),
        *("--only-binary=:all:", f"--python-version={version}"),
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
    )


def build(engine: docker.DockerClient, context: Path, base: Path) -> None:
    engine.api.import_image_from_file(str(base), repository=_BASE_IMAGE)
    try:
        engine.images.build(
            path=str(context),
            dockerfile="deploy/Dockerfile",
            tag=IMAGE,
            buildargs={"BASE_IMAGE": _BASE_IMAGE},
            network_mode="none",
            rm=True,
        )
    except docker.errors.BuildError as error:
        output = "".join(str(line) for line in error.build_log)[-2000:]
        raise ClusterError(f"the image did not build: {error.msg}\n{output}") from error


def _mirror_of(release: str) -> str:
    """Where apt gets this release from."""
    mirrors = run(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    )
    for line in mirrors.splitlines():
        if line.startswith(f"{release} "):
            return line.split()[1]
    raise ClusterError(f"apt has no source for {release}, so no base image can be made")
