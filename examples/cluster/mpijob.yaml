# Kubeflow's MPIJob. The launcher pod runs mpirun, which starts one replica in each slot.
# The operator fails the job for good if a node evicts a worker, whatever backoffLimit says. Apply
# this file again to resume, or use jobset.yaml where evictions are common.
# First make the secret that the job's hosts share:
#   kubectl create secret generic neurst-like --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: digits
spec:
  slotsPerWorker: 2
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5 # Each new mpirun resumes from the last checkpoint.
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: neurst-like
              # An ssh session has none of its pod's environment, so -x passes on what is needed.
              command:
                - mpirun
                - --allow-run-as-root
                - --bind-to
                - none
                - -x
                - NEURST_LIKE_SECRET
                - -x
                - AWS_ACCESS_KEY_ID
                - -x
                - AWS_SECRET_ACCESS_KEY
                - /opt/venv/bin/python
                - -m
                - trainer
              args:
                - --backend=horovod
                - --gin_file=configs/digits.gin
                - --model_dir=s3://my-bucket/digits
              env:
                - name: NEURST_LIKE_SECRET
                  valueFrom:
                    secretKeyRef: {name: neurst-like, key: secret}
              envFrom:
                - secretRef:
                    name: s3-credentials
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: neurst-like
              command: [/usr/sbin/sshd, -De]
              resources:
                # These are its requests too, and a node evicts last the pods that keep to theirs.
                limits: {cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi}
