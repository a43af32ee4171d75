# Moot itself. From the checkout's root: docker build -f deploy/Dockerfile -t moot .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /checkout
RUN python -m venv /tmp/tools && /tmp/tools/bin/pip install --no-cache-dir hatchling
COPY . .
RUN /tmp/tools/bin/hatchling build --target wheel

FROM ${PYTHON_IMAGE}
# curl is for health checks, git for mcp-server-git, and tini reaps what tools leave behind.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl git tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 moot \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/moot moot \
    && install -d -o moot -g moot -m 700 /var/lib/moot /var/lib/moot/tls
# The dependencies are installed for an empty Moot, so that this layer outlives a source change.
ARG EXTRAS=all
COPY pyproject.toml constraints.txt /tmp/empty/
RUN cd /tmp/empty && mkdir cards && touch README.md \
    && python -m venv /opt/moot \
    && /opt/moot/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]" \
    && /opt/moot/bin/pip uninstall -y moot \
    && rm -r /tmp/empty
COPY --from=wheel /checkout/dist /tmp/dist
ENV HF_HUB_CACHE=/opt/moot/models
RUN /opt/moot/bin/pip install --no-cache-dir --no-deps /tmp/dist/*.whl \
    && /opt/moot/bin/python -m moot_cli.deploy.models \
    && rm -rf /tmp/dist /root/.cache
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
