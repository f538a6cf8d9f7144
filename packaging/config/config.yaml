# criserver's settings, each at its default. Copy this file to /etc/criserver/config.yaml, and
# remove the # before those that you change. `criserver config` prints the result.
# Files in /etc/criserver/config.d are read after this one.

# The daemon that runs the containers: docker or containerd.
#backend: docker
#container-runtime-endpoint: unix:///run/criserver/criserver.sock
#root-directory: /var/lib/criserver
#run-directory: /run/criserver
# systemd or cgroupfs. Empty takes Docker's; on containerd, systemd where systemd runs.
#cgroup-driver: ""

# Docker only.
#docker-endpoint: unix:///var/run/docker.sock
#docker-log-spool-size: 64Mi
# Take over the running pods of a cri-dockerd that has stopped.
#adopt-pods: false
#cri-dockerd-endpoint: unix:///var/run/cri-dockerd.sock
#cri-dockerd-root-directory: /var/lib/cri-dockerd

# containerd only.
#containerd-endpoint: unix:///run/containerd/containerd.sock
#containerd-namespace: k8s.io
#containerd-snapshotter: ""
#containerd-hosts-dir: [/etc/containerd/certs.d]
#containerd-volatile-layers: true
# NRI plugins expect /var/run/nri/nri.sock. Empty is off.
#nri-socket: ""

# What a RuntimeClass may name. On Docker, the runtimes themselves are in daemon.json.
# For example {crun: {binary: /usr/bin/crun}, kata: {type: io.containerd.kata.v2, snapshotter: devmapper}}.
#runtime-handlers: {}
#default-runtime-handler: ""

# Pod networks.
#cni-bin-dir: [/opt/cni/bin, /usr/lib/cni, /usr/libexec/cni]
#cni-conf-dir: /etc/cni/net.d
#cni-cache-dir: /var/lib/cni/cache
#cni-timeout: 4m
#pod-cidr: []
#cni-conf-template: ""
#unprivileged-ports: true
#unprivileged-ping: true

# Pods.
#pod-infra-container-image: registry.k8s.io/pause:3.10.2
# On containerd: auto, always or minimal.
#pause: auto
#prime-cgroup-lock: true
# A mount's missing host path is made: anywhere if the first is true, else in these trees. [] is strict CRI.
#create-missing-host-paths: false
#create-host-paths-under: [/run, /var/run, /var/log, /etc/cni, /opt/cni, /var/lib/cni, /var/lib/calico, /lib/modules]
#allow-other-cri-pods: false
#cdi-spec-dirs: [/etc/cdi, /var/run/cdi]

# Containers.
# For example [nofile=4096:8192, memlock=unlimited].
#default-ulimits: []
#device-ownership-from-security-context: false
#selinux: auto
#ignore-image-volumes: false
#max-log-line-size: 16Ki

# Images.
#image-pull-progress-deadline: 1m
#image-credentials-file: ""
#global-credentials-file: ""
#pinned-images: []
#discard-unpacked-layers: false
#max-concurrent-downloads: 16
#download-range-size: 4Mi
#max-concurrent-unpacks: 4

# Listeners, stats and the log. The metrics address is off when empty; try 127.0.0.1:9344.
#streaming-bind-addr: 127.0.0.1:0
#metrics-bind-addr: ""
#pprof: false
#tracing-endpoint: ""
#disk-usage-budget: 2%
#log-level: info
#log-format: text
