# Moot itself. From the checkout's root: docker build -f deploy/Dockerfile -t moot .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ARG EXTRAS=all
WORKDIR /checkout
COPY . .
RUN python -m venv /opt/moot \
    && /opt/moot/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM ${PYTHON_IMAGE}
# curl is for health checks, git for mcp-server-git, and tini reaps what tools leave behind.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl git tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 moot \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/moot moot \
    && install -d -o moot -g moot -m 700 /var/lib/moot /var/lib/moot/tls
COPY --from=build /opt/moot /opt/moot
# Moot writes only to /var/lib/moot and /tmp, so the root may be read-only.
ENV PATH=/opt/moot/bin:$PATH \
    HOME=/var/lib/moot \
    MOOT_STATE=/var/lib/moot \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /srv/mesh
EXPOSE 8710 8711 8712
ENTRYPOINT ["tini", "--", "moot"]
CMD ["--help"]
