# Written by `moot deploy`, which will not overwrite your edits unless told to.
name: moot-example
services:
  postgres:
    image: postgres:17-bookworm
    user: "999:999"
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    command:
      - postgres
      - -c
      - max_connections=100
    environment:
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets:
      - source: postgres-password
        target: /run/secrets/password
    volumes:
      - postgres:/var/lib/postgresql/data
      - /var/run/postgresql
    tmpfs:
      - /tmp
    healthcheck:
      test:
        - CMD
        - pg_isready
        - -q
        - -h
        - "127.0.0.1"
      interval: "5s"
      timeout: "5s"
      retries: 3
      start_period: "120s"
    restart: unless-stopped
  databases:
    image: postgres:17-bookworm
    user: "999:999"
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    command:
      - sh
      - -c
      - PGPASSWORD=$$(cat /run/secrets/password) exec psql -h postgres -U postgres -q -v ON_ERROR_STOP=1 -f /run/secrets/databases.sql
    secrets:
      - source: postgres-password
        target: /run/secrets/password
      - source: postgres-databases.sql
        target: /run/secrets/databases.sql
    depends_on:
      postgres:
        condition: service_healthy
  gateway:
    image: moot-example:dev
    build:
      context: ../example
      dockerfile: ../compose/Dockerfile
    hostname: gateway
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:8710:8710
      - ${PUBLISH_ON:-127.0.0.1}:8712:8712
    command:
      - gateway
      - --config=moot.toml
    environment:
      MOOT_HOST: "0.0.0.0"
      MOOT_PORT: "8710"
      MOOT_AUTH: 'true'
      MOOT_TLS: 'true'
      MOOT_PUBLIC_URL: https://localhost:8710
      MOOT_GRPC_PORT: "8712"
    env_file:
      - .moot/env/gateway.env
    secrets:
      - source: keys-gateway.pem
        target: /var/lib/moot/keys/gateway.pem
      - source: trusted-gateway.json
        target: /var/lib/moot/trusted/gateway.json
      - source: trusted-editor.json
        target: /var/lib/moot/trusted/editor.json
      - source: trusted-counter.json
        target: /var/lib/moot/trusted/counter.json
      - source: keys-mesh.ca
        target: /var/lib/moot/keys/mesh.ca
    volumes:
      - /var/lib/moot
    tmpfs:
      - /tmp
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    depends_on:
      databases:
        condition: service_completed_successfully
    healthcheck:
      test:
        - CMD
        - curl
        - -fsS
        - --noproxy
        - '*'
        - --cacert
        - /var/lib/moot/tls/ca.crt
        - https://localhost:8710/readyz
      interval: "5s"
      timeout: "5s"
      retries: 3
      start_period: "120s"
    stop_grace_period: "10s"
    restart: unless-stopped
  editor:
    image: moot-example:dev
    pull_policy: never
    command:
      - serve
      - ./moot.toml:editor
    environment:
      MOOT_HOST: "0.0.0.0"
      MOOT_PORT: "8711"
      MOOT_AUTH: 'true'
      MOOT_TLS: 'true'
      MOOT_GRPC_PORT: "8712"
      MOOT_JOIN: https://gateway:8710
    env_file:
      - .moot/env/editor.env
    secrets:
      - source: keys-editor.pem
        target: /var/lib/moot/keys/editor.pem
      - source: trusted-gateway.json
        target: /var/lib/moot/trusted/gateway.json
      - source: tls-ca.crt
        target: /var/lib/moot/tls/ca.crt
    volumes:
      - /var/lib/moot
    tmpfs:
      - /tmp
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    depends_on:
      gateway:
        condition: service_healthy
      databases:
        condition: service_completed_successfully
    healthcheck:
      test:
        - CMD
        - curl
        - -fsS
        - --noproxy
        - '*'
        - --cacert
        - /var/lib/moot/tls/ca.crt
        - https://localhost:8711/readyz
      interval: "5s"
      timeout: "5s"
      retries: 3
      start_period: "120s"
    stop_grace_period: "10s"
    restart: unless-stopped
  counter:
    image: moot-example:dev
    pull_policy: never
    command:
      - serve
      - ./moot.toml:counter
    environment:
      MOOT_HOST: "0.0.0.0"
      MOOT_PORT: "8711"
      MOOT_AUTH: 'true'
      MOOT_TLS: 'true'
      MOOT_GRPC_PORT: "8712"
      MOOT_JOIN: https://gateway:8710
    env_file:
      - .moot/env/counter.env
    secrets:
      - source: keys-counter.pem
        target: /var/lib/moot/keys/counter.pem
      - source: trusted-gateway.json
        target: /var/lib/moot/trusted/gateway.json
      - source: tls-ca.crt
        target: /var/lib/moot/tls/ca.crt
    volumes:
      - /var/lib/moot
    tmpfs:
      - /tmp
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    depends_on:
      gateway:
        condition: service_healthy
      databases:
        condition: service_completed_successfully
    healthcheck:
      test:
        - CMD
        - curl
        - -fsS
        - --noproxy
        - '*'
        - --cacert
        - /var/lib/moot/tls/ca.crt
        - https://localhost:8711/readyz
      interval: "5s"
      timeout: "5s"
      retries: 3
      start_period: "120s"
    stop_grace_period: "10s"
    restart: unless-stopped
secrets:
  postgres-password:
    file: ./.moot/postgres/password
  postgres-databases.sql:
    file: ./.moot/postgres/databases.sql
  keys-gateway.pem:
    file: ./.moot/keys/gateway.pem
  trusted-gateway.json:
    file: ./.moot/trusted/gateway.json
  trusted-editor.json:
    file: ./.moot/trusted/editor.json
  trusted-counter.json:
    file: ./.moot/trusted/counter.json
  keys-mesh.ca:
    file: ./.moot/keys/mesh.ca
  keys-editor.pem:
    file: ./.moot/keys/editor.pem
  tls-ca.crt:
    file: ./.moot/tls/ca.crt
  keys-counter.pem:
    file: ./.moot/keys/counter.pem
volumes:
  postgres: {}
