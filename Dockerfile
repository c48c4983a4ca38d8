FROM python:3.13-slim

# The workspace belongs to the runner's user, and git distrusts a repository of another user.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bash ca-certificates curl git jq \
    && rm -rf /var/lib/apt/lists/* \
    && git config --system --add safe.directory '*'

# In an environment of its own, so that a job's `pip install` cannot break it.
COPY constraints.txt /tmp/source/
RUN python -m venv /opt/ci-parallel \
    && /opt/ci-parallel/bin/pip install --no-cache-dir --requirement /tmp/source/constraints.txt

COPY pyproject.toml README.md /tmp/source/
COPY ci_parallel /tmp/source/ci_parallel
RUN /opt/ci-parallel/bin/pip install --no-cache-dir --no-deps /tmp/source \
    && ln -s /opt/ci-parallel/bin/ci-parallel /usr/local/bin/ \
    && rm -rf /tmp/source

# Exec form: a shell would drop the inputs that have hyphens, and would not pass signals on.
ENTRYPOINT ["/opt/ci-parallel/bin/python", "-I", "-m", "ci_parallel"]
CMD ["action"]
