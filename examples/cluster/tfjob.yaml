# Kubeflow's TFJob. The operator gives each pod TF_CONFIG.
# First make the secret that the job's hosts share:
#   kubectl create secret generic neurst-like --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: digits
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 3
      # A pod that was stopped or killed is replaced, and a mistake in the config ends the job.
      # Set no backoffLimit: it counts all pods' restarts together, and a drain restarts them all.
      restartPolicy: ExitCode
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120 # Time to save and upload a checkpoint.
          containers:
            - name: tensorflow # The operator looks for this name.
              image: neurst-like
              command: [python, -m, trainer]
              args:
                - --backend=multi_worker_mirrored
                - --gin_file=configs/digits.gin
                - --model_dir=s3://my-bucket/digits
                - --max_restarts=5 # The other pods wait for one that is killed.
              env:
                - name: NEURST_LIKE_SECRET
                  valueFrom:
                    secretKeyRef: {name: neurst-like, key: secret}
              envFrom:
                - secretRef:
                    name: s3-credentials
              resources:
                limits: {cpu: "2", memory: 4Gi}
