FROM python:3.13-slim

# The workspace belongs to the runner's user, and git distrusts a repository of another user.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bash ca-certificates curl git git-lfs jq \
    && rm -rf /var/lib/apt/lists/* \
    && git config --system --add safe.directory '*'

# In an environment of its own, so that a job's `pip install` cannot break it.
COPY constraints.txt /tmp/source/
COPY host/install.py /tmp/source/host/
COPY ci_parallel /tmp/source/ci_parallel
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 python /tmp/source/host/install.py /opt/ci-parallel \
    && rm -rf /tmp/source /opt/ci-parallel/uv \
    && python -m compileall -qq -j0 /opt/ci-parallel/lib \
    && printf '#!/bin/sh\nexec /opt/ci-parallel/bin/python -I -m ci_parallel "$@"\n' >/usr/local/bin/ci-parallel \
    && chmod +x /usr/local/bin/ci-parallel

# Exec form: a shell would drop the inputs that have hyphens, and would not pass signals on.
ENTRYPOINT ["/opt/ci-parallel/bin/python", "-I", "-m", "ci_parallel"]
CMD ["action"]
