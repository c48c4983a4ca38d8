"""What is taken for a secret by its name or its shape, and what is not."""

import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.system.redaction import Secrets, ShapeWatcher

RANDOM = "Ab3dE9fGh2JkLm4NpQ7rStUv5WxYz8cD6eFg"
KEY_LINES = [f"MIIE{RANDOM}{RANDOM[:24]}", f"{RANDOM[::-1]}+/{RANDOM[:26]}", "Zm9vYmFy9Q=="]
PEM = "\n".join(["-----BEGIN RSA PRIVATE KEY-----", *KEY_LINES, "-----END RSA PRIVATE KEY-----"])
JWT = f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}"
SHAPED = [
    (f"got ghp_{RANDOM}.", RANDOM),
    (f"\x1b[32mghs_{RANDOM}\x1b[0m", RANDOM),
    (json.dumps(f"a\ngithub_pat_11_{RANDOM}"), RANDOM),
    (f"key=sk-ant-api03-{RANDOM}", RANDOM),
    (f"//registry/:_authToken=npm_{RANDOM}", RANDOM),
    (f"xoxb-1234567890-{RANDOM}", RANDOM),
    ("id AKIAQ2W3E4R5T6Y7U2I3", "Q2W3E4R5T6Y7U2I3"),
    (f"Cookie: session={JWT}; path=/", RANDOM),
    (PEM, KEY_LINES[0]),
    (PEM, KEY_LINES[2]),
    (json.dumps({"private_key": PEM}), KEY_LINES[1]),
    ("postgres://app:h7Kq%2F2mZx@db/app and h7Kq/2mZx", "2mZx"),
    ("redis://:k9x2q@cache:6379", "k9x2q"),
    (f"https://store.test/a?sv=1&sig={RANDOM}%3D&se=2", RANDOM),
    (f"https://store.test/a?X-Amz-Signature={RANDOM}", RANDOM),
    (f"https://hooks.slack.com/services/T01/B02/{RANDOM}", RANDOM),
    (f"> Authorization: Bearer {RANDOM}", RANDOM),
    ('{"access_token": "opaque-value", "expires_in": 60}', "opaque-value"),
    (json.dumps(json.dumps({"refresh_token": RANDOM})), RANDOM),
    ("jdbc:postgresql://h/db?user=a&password=Zq12xLeakL77&ssl=true", "Leak"),
    ("Server=db;User Id=app;Password=Zq1x&LeakA77;", "Leak"),
    ("Uid=app;Pwd=Zq1xLeakA77", "Leak"),
    ("host=db user=a password=Zq20xLeak77 port=1", "Leak"),
    ("+ DB_PASSWORD=hunter2hunter2xyz", "hunter"),
    ("postgres://app:Zq11x/Leak#K77@127.0.0.1/db", "Leak"),
]
ORDINARY = [
    "connect(password=args.db2_login, pwd=read_v2(x)) or login(password=newPassword)",
    'login(password="Tr0ub4dor&3") if password==other1234 else "?password=" + value1',
    "PWD=/home/runner2/work OLDPWD=/tmp/a1b2c3d4 password=$DB_PASS1 password=password123",
    "http://host:port/pkg/name2@1.0 file://C:/Users/Me1/a@b http://host:3000/Users/a@b.test",
    "commit 3f9a6c1d5e7b2a4c8d0e1f2a3b4c5d6e7f8a9b0c",
    str(uuid.UUID(int=0x1234567890ABCDEF1234567890ABCDEF)),
    "postgres://user:password@localhost:5432/db",
    "postgres://postgres:postgres@localhost/test",
    "mysql://root:my-secret-pw@db and redis://:secret123@cache",
    "https://x-access-token:${GITHUB_TOKEN}@host.test, amqp://u:$PASS@h, db://u:<password>@h",
    'url = f"db://{user}:{password}@{host}" % "db://%s:%s@h"',
    "docker://ubuntu:22.04@sha256:3f9a6c1d5e7b2a4c and ssh://git@host.test:22/a@b",
    "http://localhost:8080/@scope/name and http://host.test:80?mail=a@b.test",
    "export TOKEN=ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx AKIAIOSFODNN7EXAMPLE",
    '{"access_token": "ACCESS_TOKEN", "refresh_token": "<token>", "token": "left_parenthesis"}',
    'if line == "-----BEGIN PRIVATE KEY-----":\n    access_token = reply["access_token"]',
    f"-----BEGIN CERTIFICATE-----\n{KEY_LINES[0]}\n-----END CERTIFICATE-----",
    f"task-{RANDOM} sha512-{RANDOM}AIza{RANDOM[:35]}== npm_config_registry",
    f'{{"next_page_token": "{RANDOM}"}} https://api.test/?page_token={RANDOM}',
]


@pytest.mark.parametrize(("text", "part"), SHAPED)
def test_a_secret_is_known_by_its_shape(text, part):
    secrets = Secrets()
    secrets.add_shapes(text.encode())
    assert part not in secrets.redact(text)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_alone(text):
    secrets = Secrets()
    secrets.add_shapes(text.encode())
    assert secrets.redact(text) == text


@given(st.sampled_from(SHAPED), st.integers(1, 70))
def test_a_stream_gives_the_same_secrets_however_it_is_cut(shaped, size):
    data, at_once, in_chunks = f"before\n{shaped[0]}".encode(), Secrets(), Secrets()
    at_once.add_shapes(data)
    watcher = ShapeWatcher(in_chunks)
    for at in range(0, len(data), size):
        watcher.feed(data[at : at + size])
    watcher.feed(b"", final=True)
    assert (in_chunks.count, in_chunks.redact(data.decode())) == (
        at_once.count,
        at_once.redact(data.decode()),
    )


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        *((name, "made-up-1", True) for name in ("GH_PAT", "DB_PASS", "SENTRY_DSN", "MYSQL_PWD")),
        *((name, "made-up-1", True) for name in ("apiKey", "SSH_KEY", "PGPASSWORD", "NPM_AUTH")),
        ("SLACK_WEBHOOK_URL", "https://chat.test/in/1", True),
        ("DATABASE_URL", "postgres://app:my-secret-pw@db/app", True),
        ("DB_PW", "made-up-1", True),
        ("DB_CONN", "Server=db;Password=my-secret-pw;", True),
        ("DB_CONN", "Server=db;Password=k9x2q;", True),
        ("API_KEY_HEADER", f"X-Api-Key: {RANDOM}", True),
        ("WEBHOOK_EVENT", "pull_request", False),
        ("WEBHOOK_CHANNEL", "release-notes", False),
        ("TOKEN_ENCODING", "o200k_base", False),
        ("TOKEN_LIMITS", "4096,8192", False),
        ("API_KEY_HEADER", "X-Api-Key", False),
        ("SECRETS_PROVIDER", "aws-secrets-manager", False),
        ("SECRET_SCAN_PATHS", "docs/guide", False),
        ("STRIPE_KEY", RANDOM, True),
        ("ANYTHING", JWT, True),
        ("POSTGRES_PASSWORD", "postgres", False),
        ("DATABASE_URL", "postgres://postgres:postgres@db/app", False),
        ("CACHE_KEY", f"linux-{RANDOM}", False),
        ("PROJECT_KEY", "3f9a6c1d5e7b2a4c8d0e1f2a3b4c5d6e", False),
        *((name, "made-up-1", False) for name in ("PWD", "OLDPWD", "PATH", "BYPASS", "PASS_RATE")),
        *((name, "made-up-1", False) for name in ("TOKEN_FILE", "SECRET_NAME", "next_token")),
        ("MAX_TOKENS", "10000000", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, False),
    ],
)
def test_a_variable_is_known_by_its_name_and_value(name, value, is_secret):
    secrets = Secrets()
    secrets.add_from({name: value})
    assert (secrets.redact(value) != value, secrets.is_secret_variable(name, value)) == (
        is_secret,
        is_secret,
    )


def test_a_variable_that_holds_a_secret_is_one_but_a_path_is_not():
    secrets = Secrets()
    secrets.add("made-up-1")
    secrets.add("postgres")
    assert secrets.is_secret_variable("OPTIONS", "--login made-up-1")
    assert not secrets.is_secret_variable("PGDATA", "/var/lib/postgresql")
    assert not secrets.is_secret_variable("PATH", "/home/made-up-1/bin")
