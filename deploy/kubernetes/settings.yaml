apiVersion: v1
kind: ConfigMap
metadata:
  name: draftline
data:
  draftline.toml: |
    model = "HuggingFaceTB/SmolVLM-500M-Instruct"

    [engine]
    capture_all_graphs = true

    [server]
    drain_seconds = 30
    # A Service balances connections, so clients must reconnect now and then to find new replicas.
    triton_args = ["--grpc-max-connection-age=60000", "--grpc-max-connection-age-grace=3600000"]
