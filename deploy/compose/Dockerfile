# Written by `moot deploy`, which will not overwrite your edits unless told to.
ARG MOOT_IMAGE=moot
FROM ${MOOT_IMAGE}
# A builder too old for --link would also overlook Dockerfile.dockerignore.
COPY --link --chown=10001:10001 . /srv/mesh
