# An API server, to validate configs/deploy/kubernetes.yaml with. Building and testing do not need it.
channels: [conda-forge]
dependencies:
  - etcd=3
  - kubernetes-client=1.34
  - kubernetes-server=1.34
