import pytest


@pytest.fixture
def repo(project):
    """A project with one commit, of a.txt, b.txt and c.txt."""
    for name in "abc":
        project.write(f"{name}.txt", f"{name}\n")
    project.commit()
    return project
