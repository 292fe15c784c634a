# From the repository's root:  docker build -f deploy/Dockerfile -t phalanx .
FROM python:3.11-slim AS build
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY node /src/node
COPY cluster /src/cluster
RUN python -m venv /opt/phalanx && /opt/phalanx/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.11-slim
COPY --from=build /opt/phalanx /opt/phalanx
RUN useradd --uid 10001 --home-dir /state --no-create-home phalanx && install -d -o phalanx -m 700 /state
ENV PATH=/opt/phalanx/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /state
VOLUME /state
EXPOSE 7000
ENTRYPOINT ["phalanx"]
