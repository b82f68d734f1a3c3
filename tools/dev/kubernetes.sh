# shellcheck shell=bash
# Has a real API server, on loopback and with no nodes, validate the Kubernetes manifests.

run_kubernetes_check() (
  ensure_environment kubernetes
  PATH=$(environment_path kubernetes)/bin:$ENV/bin:$PATH
  manifests=$ROOT/configs/deploy/kubernetes.yaml
  scratch=$(mktemp -d)
  trap 'jobs -p | xargs -r kill -9; wait 2>/dev/null; rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  port=$((20000 + RANDOM % 10000))
  token=$(openssl rand -hex 16)
  echo "$token,checker,1,system:masters" >tokens.csv
  openssl genrsa -out accounts.key 2048
  etcd --listen-client-urls "http://127.0.0.1:$port" --advertise-client-urls "http://127.0.0.1:$port" \
    --listen-peer-urls "http://127.0.0.1:$((port + 1))" >etcd.log 2>&1 &
  kube-apiserver --etcd-servers "http://127.0.0.1:$port" --cert-dir . --token-auth-file tokens.csv \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port $((port + 2)) \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
    --service-account-issuer check --service-account-key-file accounts.key \
    --service-account-signing-key-file accounts.key >server.log 2>&1 &
  call() {
    kubectl --kubeconfig /dev/null --cache-dir cache --server "https://127.0.0.1:$((port + 2))" \
      --certificate-authority apiserver.crt --token "$token" "$@"
  }
  until call get namespace default >/dev/null 2>&1; do
    ((SECONDS < 600 && $(jobs -pr | wc -l) == 2)) || die "the API server did not start: $(tail -n 3 ./*.log)"
    sleep 1
  done
  for mistake in 's/completionMode/completionsMode/' 's/restartPolicy: Never/restartPolicy: Always/'; do
    ! sed "$mistake" "$manifests" | call create --validate=strict --dry-run=server -f - >/dev/null 2>&1 ||
      die "the server took the manifests after $mistake, so it checks nothing"
  done
  call create --validate=strict --warnings-as-errors -f "$manifests"
  say "$(kube-apiserver --version) accepts the manifests"
)
