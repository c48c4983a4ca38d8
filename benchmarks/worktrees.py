"""A repository to make worktrees of, and the same git commands for xargs."""

import subprocess
from pathlib import Path

_IDENTITY = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
# What a script needs for the same isolation: a clone, since `git worktree` shares too much.
ONE_WORKTREE = """
set -e
where=$(mktemp -d)
git clone -q --shared . "$where"
cd "$where"
echo "$1" >> "0/$1.txt"
git add -A
git diff --cached --binary --full-index HEAD > "$OLDPWD/.git/$1.patch"
rm -rf "$where"
"""


def make_repository(directory: Path, files: int) -> None:
    for number in range(files):
        path = directory / str(number // 100) / f"{number % 100}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"line {number}\n" * 100)
    (directory / ".gitignore").write_text("/*.json\n/printed\n")
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"], ["gc", "-q"]):
        subprocess.run(["git", *_IDENTITY, *arguments], cwd=directory, check=True)
