"""Environment variables: those that decide what a command does, and those in `.env` files."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.system.files import read_bounded
from ci_parallel.system.redaction import Secrets

# A job gets values of its own for these, from us or from its shell.
_REPLACED = """
    GITHUB_ENV GITHUB_OUTPUT GITHUB_PATH GITHUB_STATE GITHUB_STEP_SUMMARY
    CI_PARALLEL_JOB_OF_* CI_PARALLEL_PYTHON CI_PARALLEL_SLOT _ OLDPWD PWD SHLVL
"""

# These say which run, machine or terminal this is. A key that included them would never match.
# GitHub's are listed in full, since users give names such as GITHUB_PAGES to their own settings.
_VOLATILE_BY_SOURCE = {
    "GitHub's runner, and act": """
        ACTIONS_* GITHUB_ACTION GITHUB_ACTION_* GITHUB_ACTOR GITHUB_ACTOR_ID GITHUB_ARTIFACTS*
        GITHUB_BASE_REF GITHUB_EVENT_* GITHUB_HEAD_REF GITHUB_JOB GITHUB_REF GITHUB_REF_*
        GITHUB_RETENTION_DAYS GITHUB_RUN_* GITHUB_SHA GITHUB_TRIGGERING_ACTOR GITHUB_WORKFLOW
        GITHUB_WORKFLOW_* GITHUB_WORKSPACE RUNNER_DEBUG RUNNER_NAME RUNNER_PERFLOG RUNNER_TEMP
        RUNNER_TOOL_CACHE RUNNER_TRACKING_ID RUNNER_WORKSPACE ENABLE_RUNNER_TRACING
    """,
    "systemd, launchd, containers and tracing": """
        INVOCATION_ID JOURNAL_STREAM MANAGERPID* MEMORY_PRESSURE_* NOTIFY_SOCKET SYSTEMD_EXEC_PID
        LaunchInstanceID SECURITYSESSIONID XPC_* __CFBundleIdentifier HOSTNAME TMPDIR
        TRACEPARENT TRACESTATE
    """,
    "logins and desktops": """
        DBUS_* DESKTOP_STARTUP_ID DISPLAY GIO_LAUNCHED_* GPG_AGENT_INFO GPG_TTY MOTD_SHOWN
        SESSION_MANAGER SSH_AGENT_PID SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_TTY SUDO_COMMAND
        WAYLAND_DISPLAY WSL_INTEROP XAUTHORITY XDG_ACTIVATION_TOKEN XDG_SEAT XDG_SESSION_* XDG_VTNR
    """,
    "terminals and editors": """
        ALACRITTY_* COLORFGBG COLORTERM COLUMNS GHOSTTY_* GIT_ASKPASS GNOME_TERMINAL_* ITERM_*
        KITTY_* KONSOLE_* LC_TERMINAL* LINES NVIM STY TERM TERMCAP TERMINAL_EMULATOR TERM_PROGRAM*
        TERM_SESSION_ID TMUX TMUX_* VSCODE_* VTE_VERSION WEZTERM_* WINDOW WINDOWID WT_* ZELLIJ*
    """,
    "shells and their prompts": """
        ATUIN_* DIRENV_* FNM_MULTISHELL_PATH LSCOLORS LS_COLORS MCFLY_* POSH_* P9K_* _P9K_*
        PROMPT_COMMAND PS1 SHELL_SESSION_ID STARSHIP_* __MISE_*
    """,
}

# The search for `.env` files goes as deep as `apps/web/.env`. It is small, since every run does it.
_DEEPEST = 2
_MOST_DIRECTORIES = 500
_ENV_FILE_NAME = re.compile(r"(?!.*(example|sample|template|dist$))(\.envrc|\.env\..+|.*\.env)")
_ASSIGNMENT = re.compile(
    r"^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*"
    r"""(?:'([^']*)'|"((?:[^"\\]|\\[\s\S])*+)"|(.*))""",
    re.MULTILINE,
)
_COMMENT = re.compile(r"\s#.*")
_ESCAPE = re.compile(r'\\([n"\\$`])')


def _any_of(names: str) -> re.Pattern[str]:
    return re.compile("|".join(names.replace("*", ".*").split()))


_IS_REPLACED = _any_of(_REPLACED).fullmatch
_IS_VOLATILE = _any_of(" ".join(_VOLATILE_BY_SOURCE.values())).fullmatch


def significant_variables(
    environ: Mapping[str, str], script: str, secrets: Secrets
) -> dict[str, str]:
    """Returns the inherited variables that a result stored by `cache` or `reuse` depends on.

    A volatile variable counts only if `script` names it.

    Secrets in the values are masked. So a new token changes nothing, and a digest of the result
    cannot be used to test guesses at a password. Store only a digest all the same.
    """
    words = set(re.findall(r"\w+", script))
    return {
        name: secrets.redact(value)
        for name, value in sorted(environ.items())
        if not _IS_REPLACED(name) and (name in words or not _IS_VOLATILE(name))
    }


def add_env_files(workspace: Path, secrets: Secrets) -> None:
    """Adds the secrets in the workspace's `.env` files, which a job could print. Blocks."""
    directories = [(str(workspace), 0)]
    for directory, depth in islice(directories, _MOST_DIRECTORIES):
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    add_env_file(entry.path, secrets)
                elif depth < _DEEPEST and entry.name not in (".git", "node_modules"):
                    directories.append((entry.path, depth + 1))


def add_env_file(path: str, secrets: Secrets) -> None:
    """Adds the secrets in a file, if its name is like `.env`.

    A named pipe is skipped, since reading it would wait for its writer.
    """
    name = path.rpartition("/")[2]
    if ".env" in name and _ENV_FILE_NAME.fullmatch(name) and os.path.isfile(path):
        with suppress(OSError, ValueError):
            text = read_bounded(Path(path), MIB).decode("utf-8-sig", errors="surrogateescape")
            secrets.add_from_file(name, _assignments_in(text))


def _assignments_in(text: str) -> Iterator[tuple[str, str]]:
    for name, single_quoted, double_quoted, bare in _ASSIGNMENT.findall(text):
        unescaped = _ESCAPE.sub(lambda escape: escape[1].replace("n", "\n"), double_quoted)
        expanded = unescaped or _COMMENT.sub("", bare)
        # A value such as `$OTHER` only says where the secret comes from.
        yield name, single_quoted or ("" if expanded.startswith("$") else expanded)
