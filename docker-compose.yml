# A SuperLink behind its proxy, 3 honest sites and, under the profile `malicious`, 2 colluders
# with their adversary. For other sizes and for several machines, see docs/deployment.md.
#
#   fedthorn deploy init --colluders 2
#   FEDTHORN_UID=$(id -u) docker compose --profile malicious up --build --wait
#   docker compose exec superlink fedthorn deploy run --rounds 3
#
# Made from fedthorn/deployment/templates by `python -m fedthorn.deployment.topology`.

x-service: &service
  image: fedthorn
  pull_policy: never
  # The owner of the bundles, whose files no one else can read. Under rootless Docker that is 0.
  user: "${FEDTHORN_UID:-1000}"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # With no limit on tries, since Flower turns a killed node away for its first 60 seconds.
  restart: unless-stopped
  # Unlike Docker's default, this driver rotates its files.
  logging: {driver: local}

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 3m

services:
  superlink:
    <<: *service
    build: .
    command: fedthorn deploy serve superlink --listen 0.0.0.0:8000
    networks: [backend]
    volumes:
      - ./deployment/server/superlink:/service/bundle:ro
      - ./deployment/server/data:/service/data:ro
      - ./deployment/server/runs:/service/runs
      - superlink-state:/service/state
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:8000", --registered]

  proxy:
    <<: *service
    command: fedthorn deploy serve proxy --listen 0.0.0.0:8443 --superlink superlink:8000
    # If root owns the bundle, nginx needs these to run its workers as `nobody`. Others gain nothing.
    cap_add: [CHOWN, KILL, SETGID, SETUID]
    networks: [backend, nodes]
    ports: ["127.0.0.1:8443:8443"]
    volumes:
      - ./deployment/server/proxy:/service/bundle:ro
    depends_on:
      superlink: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:8443"]

  site-0:
    <<: *service
    command: fedthorn deploy serve node --listen 127.0.0.1:9094 --superlink proxy:8443
    networks: [nodes]
    volumes:
      - ./deployment/site-0/node:/service/bundle:ro
      - ./deployment/site-0/data:/service/data:ro
      - ./deployment/site-0/privacy:/service/privacy
      - site-0-state:/service/state
    depends_on:
      proxy: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:9094"]

  site-1:
    <<: *service
    command: fedthorn deploy serve node --listen 127.0.0.1:9094 --superlink proxy:8443
    networks: [nodes]
    volumes:
      - ./deployment/site-1/node:/service/bundle:ro
      - ./deployment/site-1/data:/service/data:ro
      - ./deployment/site-1/privacy:/service/privacy
      - site-1-state:/service/state
    depends_on:
      proxy: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:9094"]

  site-2:
    <<: *service
    command: fedthorn deploy serve node --listen 127.0.0.1:9094 --superlink proxy:8443
    networks: [nodes]
    volumes:
      - ./deployment/site-2/node:/service/bundle:ro
      - ./deployment/site-2/data:/service/data:ro
      - ./deployment/site-2/privacy:/service/privacy
      - site-2-state:/service/state
    depends_on:
      proxy: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:9094"]

  # Ray's own ports stay on loopback. The colluders' port takes a token and is never published.
  adversary:
    <<: *service
    profiles: [malicious]
    command: fedthorn deploy serve adversary --listen 0.0.0.0:10001
    networks: [collusion]
    shm_size: 1gb
    volumes:
      - ./deployment/adversary/actor:/service/bundle:ro
      - adversary-state:/service/state
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:10001"]

  colluder-0:
    <<: *service
    profiles: [malicious]
    command: >-
      fedthorn deploy serve node --listen 127.0.0.1:9094 --superlink proxy:8443
      --adversary adversary:10001
    networks: [nodes, collusion]
    volumes:
      - ./deployment/adversary/colluder-0:/service/bundle:ro
      - ./deployment/adversary/data:/service/data:ro
      - colluder-0-state:/service/state
    depends_on:
      proxy: {condition: service_healthy}
      adversary: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:9094"]

  colluder-1:
    <<: *service
    profiles: [malicious]
    command: >-
      fedthorn deploy serve node --listen 127.0.0.1:9094 --superlink proxy:8443
      --adversary adversary:10001
    networks: [nodes, collusion]
    volumes:
      - ./deployment/adversary/colluder-1:/service/bundle:ro
      - ./deployment/adversary/data:/service/data:ro
      - colluder-1-state:/service/state
    depends_on:
      proxy: {condition: service_healthy}
      adversary: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, fedthorn, deploy, check, "127.0.0.1:9094"]

networks:
  backend:
  nodes:
  collusion: {internal: true}

volumes:
  superlink-state:
  site-0-state:
  site-1-state:
  site-2-state:
  adversary-state:
  colluder-0-state:
  colluder-1-state:
