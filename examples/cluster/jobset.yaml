# A JobSet. A pod knows only its own index, so the flags give the rest.
# First make the secret that the job's hosts share:
#   kubectl create secret generic neurst-like --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: digits
spec:
  failurePolicy:
    maxRestarts: 10 # Of all the pods together, which resume from the last checkpoint.
  replicatedJobs:
    - name: workers
      template:
        spec:
          completionMode: Indexed
          completions: 3
          parallelism: 3
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120 # Time to save and upload a checkpoint.
              containers:
                - name: trainer
                  image: neurst-like
                  command: [python, -m, trainer]
                  args:
                    - --backend=horovod
                    - --hosts=3
                    - --coordinator=digits-workers-0-0.digits:7700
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
