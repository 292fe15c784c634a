# From the repository's root:  docker build -f deploy/Dockerfile -t phalanx .
FROM python:3.11-slim AS build
# For a GPU, give the index of PyTorch's build for your CUDA version. It adds several gigabytes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=privacy
ENV PATH=/opt/phalanx/bin:$PATH PIP_NO_CACHE_DIR=1
COPY constraints.txt /src/
# Its other dependencies come with Phalanx's, at the pinned versions that PyTorch's index may lack.
RUN python -m venv /opt/phalanx && pip install --no-deps --constraint /src/constraints.txt --index-url "$TORCH_INDEX" torch
COPY pyproject.toml README.md LICENSE /src/
COPY node /src/node
COPY cluster /src/cluster
RUN pip install --constraint /src/constraints.txt "/src[$EXTRAS]"

FROM python:3.11-slim
COPY --from=build /opt/phalanx /opt/phalanx
RUN useradd --uid 10001 --home-dir /state --no-create-home phalanx && install -d -o phalanx -m 700 /state
ENV PATH=/opt/phalanx/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /state
VOLUME /state
EXPOSE 7000
ENTRYPOINT ["phalanx"]
