# Written by `moot deploy`, which will not overwrite your edits unless told to.
ARG MOOT_IMAGE=moot
FROM ${MOOT_IMAGE}
COPY --chown=10001:10001 . /srv/mesh
# This stops a builder that overlooks Dockerfile.dockerignore, and so has copied secrets.
RUN ["python", "-I", "-m", "moot_cli.deploy.left_out"]
