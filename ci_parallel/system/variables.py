"""Which inherited variables can decide what a command does, for `cache` and for `reuse`."""

import re
from collections.abc import Mapping

from ci_parallel.system.redaction import Secrets

# A job gets values of its own for these, from us or from its shell.
_REPLACED = """
    GITHUB_ENV GITHUB_OUTPUT GITHUB_PATH GITHUB_STATE GITHUB_STEP_SUMMARY
    CI_PARALLEL_JOB_OF_* CI_PARALLEL_PYTHON CI_PARALLEL_SLOT _ OLDPWD PWD SHLVL
"""

# These say which run, machine or terminal this is. With them in a key, it would never match.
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


def _any_of(names: str) -> re.Pattern[str]:
    return re.compile("|".join(names.replace("*", ".*").split()))


_IS_REPLACED = _any_of(_REPLACED).fullmatch
_IS_VOLATILE = _any_of(" ".join(_VOLATILE_BY_SOURCE.values())).fullmatch


def significant_variables(
    environ: Mapping[str, str], script: str, secrets: Secrets
) -> dict[str, str]:
    """The variables that a stored result depends on. A volatile one counts if `script` names it.

    Secrets in the values are masked. So a new token changes nothing, and a digest of the result
    cannot be used to test guesses at a password. Store only a digest all the same.
    """
    words = set(re.findall(r"\w+", script))
    return {
        name: secrets.redact(value)
        for name, value in sorted(environ.items())
        if not _IS_REPLACED(name) and (name in words or not _IS_VOLATILE(name))
    }
