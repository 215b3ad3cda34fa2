x-server: &server
  build: .
  image: draftline:0.1.0
  environment:
    DRAFTLINE_CONFIG: /etc/draftline/draftline.toml
    DRAFTLINE_API_KEY: ${DRAFTLINE_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
  ports:
    - ${DRAFTLINE_BIND:-127.0.0.1}:8000:8000 # HTTP
    - ${DRAFTLINE_BIND:-127.0.0.1}:8001:8001 # gRPC
    - ${DRAFTLINE_BIND:-127.0.0.1}:8002:8002 # Metrics
    - ${DRAFTLINE_BIND:-127.0.0.1}:8003:8003 # OpenAI
  volumes:
    - ./deploy/draftline.toml:/etc/draftline/draftline.toml:ro
    - ${DRAFTLINE_MODELS:-./models}:/models:ro
    - cache:/cache
  shm_size: 4gb
  init: true # A restart orphans the models' processes, and someone must reap them.
  restart: unless-stopped
  stop_grace_period: 45s # Above server.drain_seconds.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gpu:
    <<: *server
    profiles: [gpu]
    command: [--target-device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  two-gpus:
    <<: *server
    profiles: [two-gpus]
    command: [--no-colocate, --target-device, "cuda:0", --draft-device, "cuda:1"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 2, capabilities: [gpu] }]

  cpu:
    <<: *server
    profiles: [cpu]
    command: [--target-device, cpu, --image-size, "512"]

volumes:
  cache:
