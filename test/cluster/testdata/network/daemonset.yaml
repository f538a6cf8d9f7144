# A network add-on that needs of the runtime what Flannel does: the same host paths, with a type only where Flannel
# gives one, the host's network, and the same added capabilities.
apiVersion: v1
kind: ServiceAccount
metadata: {name: network, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: network}
rules: [{apiGroups: [""], resources: [nodes], verbs: [list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: network}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: network}
subjects: [{kind: ServiceAccount, name: network, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: network, namespace: kube-system}
spec:
  selector: {matchLabels: {app: network}}
  template:
    metadata: {labels: {app: network}}
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: network
      tolerations: [{operator: Exists, effect: NoSchedule}]
      initContainers:
        - name: install-plugin
          image: registry.test/network:latest
          command: [cp, /plugin, /opt/cni/bin/routed]
          volumeMounts: [{name: plugins, mountPath: /opt/cni/bin}]
        - name: install-config
          image: registry.test/network:latest
          command: [cp, /10-routed.conflist, /etc/cni/net.d/]
          volumeMounts: [{name: config, mountPath: /etc/cni/net.d}]
      containers:
        - name: agent
          image: registry.test/network:latest
          command: [/agent]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          securityContext: {capabilities: {add: [NET_ADMIN, NET_RAW]}}
          readinessProbe: {exec: {command: [test, -s, /run/flannel/subnet]}, periodSeconds: 3, timeoutSeconds: 30}
          volumeMounts:
            - {name: run, mountPath: /run/flannel}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - {name: run, hostPath: {path: /run/flannel}}
        - {name: plugins, hostPath: {path: /opt/cni/bin}}
        - {name: config, hostPath: {path: /etc/cni/net.d}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
