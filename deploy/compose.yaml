# One site's node:  SITE=alice SITE_DIR=/srv/site docker compose -f deploy/compose.yaml up
# SITE_DIR holds run.toml, keys/ and the data, all readable by user 10001.
name: phalanx
services:
  node:
    build: { context: .., dockerfile: deploy/Dockerfile }
    image: phalanx
    command: [run, /site/run.toml, --as, "${SITE:?set SITE}", --listen, "0.0.0.0:7000", --out, /state, --stay]
    ports: ["${PORT:-7000}:7000"]
    volumes:
      - { type: bind, source: "${SITE_DIR:?set SITE_DIR}", target: /site, read_only: true }
      - state:/state
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    shm_size: 2gb  # A DataLoader's workers pass batches through it.
    restart: unless-stopped  # Also after a reboot. With --stay, a node that has finished idles.
    stop_grace_period: 5m
    healthcheck:
      test: [CMD, phalanx, status, /state, --json]
      start_period: 10m
volumes:
  state:
