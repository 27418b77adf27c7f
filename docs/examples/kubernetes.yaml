# kubectl apply -f docs/examples/kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: grpo
spec:
  backoffLimit: 3
  podFailurePolicy:  # These endings start a new pod, and do not use up backoffLimit.
    rules:
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # No less than the profile's grace_seconds.
      containers:
        - name: trainer
          image: YOUR_IMAGE
          # No shell in between: only the container's main process gets SIGTERM.
          command: [python, docs/examples/grpo.py, /runs/grpo]
          volumeMounts: [{name: runs, mountPath: /runs}]
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
