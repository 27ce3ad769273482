# Three replicas of an archive from model_store/, behind HAProxy. See docs/proxy.md.
#   docker compose -f compose.replicas.yaml up
name: loadbay-replicas

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [replicas]
  stop_grace_period: 30s
  restart: unless-stopped

services:
  proxy:
    <<: *confined
    image: haproxy:2.6
    environment:
      LOADBAY_KEY: ${LOADBAY_KEY:?Set it to the key that clients must send.}
      LOADBAY_ARCHIVE_ID: ${LOADBAY_ARCHIVE_ID:-models}
      LOADBAY_REPLICAS: replica:8080
    volumes:
      - ./deploy/proxy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - 127.0.0.1:8110:8080

  # A replica takes no key. So it publishes no port, and shares its network with the proxy alone.
  replica:
    <<: *confined
    build: {context: ., target: llm}
    command: [serve, "${LOADBAY_ARCHIVE:-models.mar}"]
    environment:
      TS_DISABLE_TOKEN_AUTHORIZATION: "true"
    volumes:
      - ./model_store:/home/loadbay/model_store:ro
      - cache:/home/loadbay/.cache
    mem_limit: ${LOADBAY_MEMORY:-4g}
    shm_size: 1g
    deploy: {replicas: 3}

networks:
  replicas:

volumes:
  cache:
