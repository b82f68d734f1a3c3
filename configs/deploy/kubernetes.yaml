# Trains on 4 pods, which find each other through the Service. A pod that is lost or drained is
# replaced, and joins the running job. If that is pod 0, which serves the coordinator, all are
# replaced and resume. First put in your image, and make a token once:
#
#   openssl rand -hex 32 | kubectl create secret generic lockstep --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes.yaml
#
# The claim `lockstep-work` must exist, be ReadWriteMany, and hold job.yaml and its data.
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  clusterIP: None # So that each pod has a name, such as lockstep-0.lockstep.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: lockstep
  ports:
    - name: coordinator
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: lockstep
spec:
  completionMode: Indexed
  completions: 4 # These two and the larger number in LOCKSTEP_NODES go together.
  parallelism: 4
  # A replacement waits 10 seconds, doubled for each earlier failure up to 10 minutes, and ignored
  # failures count too. With a limit for each index, only that pod's own failures count.
  backoffLimitPerIndex: 6
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore # The pod was preempted or drained.
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore # It has saved and stopped early.
        onExitCodes: {containerName: lockstep, operator: In, values: [75]}
      - action: FailJob # The job file or the data is wrong. A system error gives 1, and is retried.
        onExitCodes: {containerName: lockstep, operator: In, values: [2]}
  template:
    spec:
      subdomain: lockstep
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # To save in.
      containers:
        - name: lockstep
          image: lockstep:latest # See the Dockerfile.
          args: [train, job.yaml, --output, runs/job, --resume]
          workingDir: /work
          env:
            - name: LOCKSTEP_NODES
              value: "3:4" # With a range, the others go on while a drained pod is away.
            - name: LOCKSTEP_TOKEN_FILE
              value: /etc/lockstep/token
          # No gRPC probe: only pod 0 serves the coordinator, so one would fail on all the others.
          ports:
            - containerPort: 29500
          resources:
            limits: # For GPUs, add nvidia.com/gpu.
              cpu: "8"
              memory: 16Gi
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: token, mountPath: /etc/lockstep, readOnly: true}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: lockstep-work}
        - name: token
          secret: {secretName: lockstep}
