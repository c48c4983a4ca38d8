"""The variables that say whether git may fetch, and with which credentials.

In a partial clone, such as a sparse checkout in a workflow, any command fetches what it lacks.
"""

from collections.abc import Mapping

# Git before 2.39.4 does not know the first. The second makes its fetch fail before it connects.
NO_FETCH = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
# Git asks a helper only once a server has refused it, so the checkout's own credentials come first.
# Unlike a header, its answer does not follow a redirect to another address.
_HELPER = (
    '!f() { test "$1" != get || '
    'printf "username=x-access-token\\npassword=%s\\n" "$GITHUB_TOKEN"; }; f'
)


def fetch_variables(environ: Mapping[str, str], token: str | None = None) -> dict[str, str]:
    """Git asks no person, and gives `GITHUB_TOKEN` only to the workflow's own repository.

    `environ` is the process's, so that no job's $GITHUB_ENV can name another server. `token` is a
    step's own, in place of the process's.
    """
    variables = {"GIT_TERMINAL_PROMPT": "0"}
    token = (token or environ.get("GITHUB_TOKEN", "")).strip()
    server, repository = environ.get("GITHUB_SERVER_URL"), environ.get("GITHUB_REPOSITORY")
    if not (token and server and repository):
        return variables
    url = f"{server.rstrip('/')}/{repository}"
    # The empty value drops the user's helpers for that URL, which would save the token.
    settings = [
        (f"credential.{url}{suffix}.helper", helper)
        for suffix in ("", ".git")
        for helper in ("", _HELPER)
    ]
    count = environ.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    for index, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables | {"GIT_CONFIG_COUNT": str(first + len(settings)), "GITHUB_TOKEN": token}
