image: phalanx:latest  # Build deploy/Dockerfile, and push it where your cluster can pull it.

# The nodes that this release runs. Each needs a Secret with its key:
#   kubectl create secret generic RELEASE-NAME-key --from-file=key=keys/NAME.key
nodes: [alice, bob, carol]

# A ConfigMap with run.toml, and any task file or certificate that it names, side by side:
#   kubectl create configmap RELEASE-run --from-file=run.toml
# A node's address in run.toml is RELEASE-NAME-0.RELEASE:7000.
runConfigMap: ""  # Default: RELEASE-run

# For each node that has data of its own, any Kubernetes volume source. It is mounted read-only at /data.
#   alice: { persistentVolumeClaim: { claimName: alice-rows, readOnly: true } }
data: {}
dataFile: ""  # The file in that volume to pass as --data, if any.

extraArgs: []
metrics: false  # Serve Prometheus metrics on the pod's port 9464.
storage: 10Gi
sharedMemory: 2Gi  # The size of /dev/shm, through which a DataLoader's workers pass batches.
resources: {}
