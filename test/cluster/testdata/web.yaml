# A server on each node, which answers with the node's name, and a Service for both.
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: testbed}
spec:
  selector: {matchLabels: {node: testbed}}
  template:
    metadata: {labels: {app: web, node: testbed}}
    spec:
      nodeSelector: {kubernetes.io/hostname: testbed}
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: registry.test/busybox:latest
          command: [sh, -c, "echo $NODE >/tmp/index.html; echo serving on $NODE; exec httpd -f -p 8080 -h /tmp"]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          readinessProbe: {httpGet: {port: 8080}, timeoutSeconds: 30}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: testbed-2}
spec:
  selector: {matchLabels: {node: testbed-2}}
  template:
    metadata: {labels: {app: web, node: testbed-2}}
    spec:
      nodeSelector: {kubernetes.io/hostname: testbed-2}
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: registry.test/busybox:latest
          command: [sh, -c, "echo $NODE >/tmp/index.html; echo serving on $NODE; exec httpd -f -p 8080 -h /tmp"]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          readinessProbe: {httpGet: {port: 8080}, timeoutSeconds: 30}
