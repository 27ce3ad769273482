# `docker compose up` serves the demo, `up llm` the chat model, and `up models` an archive of yours from
# model_store/, all under TorchServe. `up standalone` serves yours without Java. See docs/deployment.md.
name: loadbay

x-container: &container
  build: {context: ., target: server}
  volumes:
    - examples:/home/loadbay/model_store
    - cache:/home/loadbay/.cache
  mem_limit: 4g
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *container
  shm_size: 1g
  healthcheck:
    test: [CMD, loadbay, status, --local]
    interval: 10s
    timeout: 10s
    start_period: 10m
  stop_grace_period: 30s
  restart: unless-stopped

services:
  demo-archive:
    <<: *container
    command: [build-archive, demo]

  demo:
    <<: *server
    command: [serve, demo.mar]
    depends_on:
      demo-archive: {condition: service_completed_successfully}
    ports:
      - 127.0.0.1:8080:8080 # inference
      - 127.0.0.1:8082:8082 # metrics
      - 127.0.0.1:7070:7070 # gRPC

  llm-archive:
    <<: *container
    profiles: [llm]
    command: [build-archive, llm]

  llm:
    <<: *server
    profiles: [llm]
    build: {context: ., target: llm}
    command: [serve, llm.mar]
    mem_limit: 6g
    depends_on:
      llm-archive: {condition: service_completed_successfully}
    ports:
      - 127.0.0.1:8090:8080
      - 127.0.0.1:8092:8082

  models:
    <<: *server
    profiles: [models]
    build: {context: ., target: llm}
    command: [serve, "${LOADBAY_ARCHIVE:-models.mar}"]
    volumes:
      - ./model_store:/home/loadbay/model_store:ro
      - cache:/home/loadbay/.cache
    mem_limit: ${LOADBAY_MEMORY:-4g}
    ports:
      - 127.0.0.1:8100:8080
      - 127.0.0.1:8102:8082
      - 127.0.0.1:7100:7070

  standalone:
    <<: *server
    profiles: [standalone]
    build: {context: ., target: standalone-llm}
    command:
      [loadbay, serve, "model_store/${LOADBAY_ARCHIVE:-models.mar}", --host, 0.0.0.0, --grpc-port, "7070", --logs, "-"]
    environment:
      LOADBAY_KEY: ${LOADBAY_KEY:-} # The server refuses to start without it. `:?` would stop the other services too.
    volumes:
      - ./model_store:/home/loadbay/model_store:ro
      - cache:/home/loadbay/.cache
    mem_limit: ${LOADBAY_MEMORY:-4g}
    stop_grace_period: 135s # The requests in hand get `responseTimeout`, which is 120 s by default.
    ports:
      - 127.0.0.1:8120:8080
      - 127.0.0.1:8122:8082
      - 127.0.0.1:7120:7070

volumes:
  examples: # Not in model_store/, where the image's user may not write.
  cache:
