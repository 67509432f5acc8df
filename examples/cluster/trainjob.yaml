# Kubeflow Trainer v2. Its PyTorch runtime tells each pod its place, and no PyTorch is needed.
# First make the secret that the job's hosts share:
#   kubectl create secret generic neurst-like --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: digits
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 3
    image: neurst-like
    command: [python, -m, trainer]
    args:
      - --backend=horovod
      - --gin_file=configs/digits.gin
      - --model_dir=s3://my-bucket/digits
    env:
      - name: NEURST_LIKE_SECRET
        valueFrom:
          secretKeyRef: {name: neurst-like, key: secret}
      - name: AWS_ACCESS_KEY_ID
        valueFrom:
          secretKeyRef: {name: s3-credentials, key: AWS_ACCESS_KEY_ID}
      - name: AWS_SECRET_ACCESS_KEY
        valueFrom:
          secretKeyRef: {name: s3-credentials, key: AWS_SECRET_ACCESS_KEY}
    resourcesPerNode:
      limits: {cpu: "2", memory: 4Gi}
