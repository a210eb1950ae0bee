apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    varek.dev/policy-required: "true"
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: varek.dev/v1alpha1
kind: VarekPolicy
metadata: {name: reader, namespace: agents}
spec:
  policy: |
    deny path /work/.env
    allow path /work/
    allow path /bin/ readonly
    allow path /lib/ readonly
    allow path /lib64/ readonly
    allow exec /bin/sh
---
apiVersion: v1
kind: Pod
metadata:
  name: agent
  namespace: agents
  annotations:
    varek.dev/policy: reader
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: Localhost, localhostProfile: varek/unsupervised.json}
  containers:
    - name: agent
      image: busybox
      command: [/bin/sh, -c, "echo hello >/work/notes && echo wrote notes; echo key >/work/.env"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      volumeMounts:
        - {name: work, mountPath: /work}
  volumes:
    - {name: work, emptyDir: {}}
