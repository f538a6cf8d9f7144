# For a node that ran cri-dockerd. Copy this file to /etc/criserver/config.yaml.
backend: docker

# kubelet and crictl keep their settings. Disable cri-docker.socket first.
container-runtime-endpoint: unix:///var/run/cri-dockerd.sock

# As Docker does for cri-dockerd, create a hostPath that does not exist.
create-missing-host-paths: true

# Uncomment this to take over the running pods, once cri-dockerd has stopped.
#adopt-pods: true
