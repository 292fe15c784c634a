image: phalanx:latest  # Build deploy/Dockerfile, and push it where your cluster can pull it.

# The nodes that this release runs. Each needs a Secret with its key:
#   kubectl create secret generic RELEASE-NAME-key --from-file=key=keys/NAME.key
nodes: [alice, bob, carol]

# A ConfigMap with run.toml, every member's certificate and any task file, side by side:
#   kubectl create configmap RELEASE-run --from-file=run.toml --from-file=alice.crt ...
# A node's address in run.toml is RELEASE-NAME-0.RELEASE:7000.
runConfigMap: ""  # Default: RELEASE-run

extraArgs: []
metrics: false  # Serve Prometheus metrics on the pod's port 9464.
storage: 10Gi
resources: {}
