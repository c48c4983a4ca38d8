"""`scripts/release`, with a stand-in for docker and a git remote on disk."""

import shutil
import subprocess

import pytest
import yaml

from ci_parallel import __version__
from tests.support.project import ROOT

DIGEST = f"registry.example/acme/tool@sha256:{'a' * 64}"
DOCKER = f"""
    #!/bin/sh
    echo "$@" >> ../docker.log
    tar -tf - > ../context
    while [ "$1" != --metadata-file ]; do shift; done
    echo '{{"containerimage.config.digest": "sha256:{"b" * 64}",' > "$2"
    echo ' "containerimage.digest": "{DIGEST.partition("@")[2]}"}}' >> "$2"
"""


@pytest.fixture
def release(project):
    for name in ("scripts/release", "action.yml", "host/action.yml", "ci_parallel/__init__.py"):
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    project.commit()
    project.git("init", "-q", "--bare", "../origin")
    project.git("remote", "add", "origin", "../origin")
    project.write(".gitconfig", "[user]\nname = test\nemail = test@example.com")
    docker = project.write("../bin/docker", DOCKER)
    docker.chmod(0o755)
    env = project.env | {"PATH": f"{docker.parent}:{project.env['PATH']}"}

    def run():
        command = ["scripts/release", "publish", "registry.example/Acme/tool"]
        return subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)

    return run


def test_the_pushed_tags_name_the_image_by_digest_and_main_still_builds(project, release):
    assert release().returncode == 0
    for tag in ("v2", f"v{__version__}"):
        action = yaml.safe_load(project.git("-C", "../origin", "show", f"{tag}:action.yml"))
        assert action["runs"]["image"] == f"docker://{DIGEST}"
    assert project.git("diff", "--name-only", "main", "v2") == "action.yml\n"
    assert "image: Dockerfile" in (project / "action.yml").read_text()


def test_the_image_is_built_from_the_commit_for_both_processors(project, release):
    release()
    (command,) = (project / "../docker.log").read_text().splitlines()
    assert command.startswith("buildx build --platform linux/amd64,linux/arm64 ")
    assert ("--push" in command, ".gitconfig" in (project / "../context").read_text()) == (
        True,
        False,
    )


def test_a_version_is_released_only_once(release):
    release()
    assert "raise __version__" in release().stderr


def test_uncommitted_changes_stop_it_before_anything_is_pushed(project, release):
    project.write("action.yml", "changed")
    assert ("commit your changes" in release().stderr, (project / "../docker.log").exists()) == (
        True,
        False,
    )
