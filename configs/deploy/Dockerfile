# From the repository's root:
#
#   docker build -f configs/deploy/Dockerfile -t lockstep .
#
# For GPUs, add --build-arg CUDA=12 and a BASE that has CUDA 12's libraries, cuDNN 9 and NCCL.
ARG BASE=debian:bookworm-slim

FROM debian:bookworm-slim AS build
ARG CUDA=none
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl
COPY . /source
RUN LOCKSTEP_CUDA=$CUDA /source/dev install /opt/lockstep

FROM $BASE
COPY --from=build /opt/lockstep /opt/lockstep
ENV PATH=/opt/lockstep/bin:$PATH
# The program must be the first process, so that SIGTERM reaches it and it saves.
ENTRYPOINT ["lockstep"]
