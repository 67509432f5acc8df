# A Volcano job: two pods with two replicas each.
# First make the secret that the job's hosts share:
#   kubectl create secret generic neurst-like --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: digits
spec:
  schedulerName: volcano
  minAvailable: 2
  maxRetry: 5
  plugins:
    env: [] # VC_TASK_INDEX
    svc: [] # VC_WORKER_HOSTS, and a name for each pod
  policies:
    - events: [PodEvicted, PodFailed]
      action: RestartJob
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120 # Time to save and upload a checkpoint.
          containers:
            - name: trainer
              image: neurst-like
              command: [python, -m, trainer]
              args:
                - --backend=byteps
                - --replicas=4
                - --gin_file=configs/digits.gin
                - --model_dir=s3://my-bucket/digits
              env:
                - name: NEURST_LIKE_SECRET
                  valueFrom:
                    secretKeyRef: {name: neurst-like, key: secret}
              envFrom:
                - secretRef:
                    name: s3-credentials
              resources:
                limits: {cpu: "2", memory: 4Gi}
