# From the repository's root: docker build -f examples/cluster/Dockerfile -t neurst-like .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY . /source
RUN pip install --no-cache-dir "/source[images,remote,text]"
RUN python -m neurst_like install horovod && python -m neurst_like install byteps

FROM python:3.11-slim-bookworm
# Open MPI and ssh serve mpijob.yaml only. The operator makes a new key for each job.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openmpi-bin openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /run/sshd \
    && printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' \
        > /etc/ssh/ssh_config.d/mpi.conf \
    && printf 'StrictModes no\n' > /etc/ssh/sshd_config.d/mpi.conf
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# Add your gin files, and the modules that they import, to this folder.
WORKDIR /job
CMD ["python", "-m", "neurst_like", "doctor"]
