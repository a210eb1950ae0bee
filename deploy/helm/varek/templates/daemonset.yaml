apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "varek.named" (list . "node") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "varek.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "varek.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: node
    spec:
      serviceAccountName: {{ .Release.Name }}-node
      # Only the node's container gets the token.
      automountServiceAccountToken: false
      # The daemon knows wardens and containers by their numbers on the host.
      hostPID: true
      # The node gives wardens this pod's name server as the cluster's.
      dnsPolicy: ClusterFirst
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector) }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: node
          {{- include "varek.image" . | nindent 10 }}
          args:
            - node
            - {{ printf "--install=%s/varek" .Values.programFolder | quote }}
            {{- if not .Values.nri.enabled }}
            - --no-nri
            {{- end }}
            {{- range .Values.runtimeClasses }}
            - --runtime-class={{ . }}
            {{- end }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # A tenant's policy is loaded in a thread with an empty root. Default profiles refuse its `unshare`.
            capabilities: {drop: [ALL], add: [SYS_CHROOT]}
            seccompProfile: {type: Unconfined}
            # SELinux would keep an ordinary container from the host's folders and the runtime's socket.
            seLinuxOptions: {type: spc_t}
          readinessProbe:
            exec: {command: [/usr/bin/varek, node, --ready]}
            timeoutSeconds: 5
          resources: {{ toJson .Values.node.resources }}
          volumeMounts:
            # The wardens run on the host, so VAREK's folders have the same paths here.
            - {name: run, mountPath: /run/varek}
            - {name: config, mountPath: /etc/varek, readOnly: true}
            - {name: program, mountPath: {{ quote .Values.programFolder }}}
            - {name: profile, mountPath: /var/lib/kubelet/seccomp/varek}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- if .Values.nri.enabled }}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            {{- end }}
        {{- if .Values.daemon.enabled }}
        - name: daemon
          {{- include "varek.image" . | nindent 10 }}
          args: [daemon, {{ printf "--metrics=%s:9477" .Values.daemon.metricsAddress | quote }}]
          ports:
            - {name: metrics, containerPort: 9477}
          securityContext:
            # To load the hooks. It also leaves the container in the host's cgroup namespace.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources: {{ toJson .Values.daemon.resources }}
          volumeMounts:
            - {name: run, mountPath: /run/varek}
            - {name: config, mountPath: /etc/varek}
            - {name: state, mountPath: /var/lib/varek}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            # If the daemon has to mount it, the pins must outlive the pod.
            - {name: pins, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
        {{- end }}
      volumes:
        - {name: run, hostPath: {path: /run/varek, type: DirectoryOrCreate}}
        - {name: config, hostPath: {path: /etc/varek, type: DirectoryOrCreate}}
        - {name: program, hostPath: {path: {{ quote .Values.programFolder }}, type: DirectoryOrCreate}}
        - name: profile
          hostPath: {path: {{ printf "%s/seccomp/varek" .Values.kubeletFolder | quote }}, type: DirectoryOrCreate}
        {{- if .Values.nri.enabled }}
        # The folder, since the runtime makes a new socket each time it starts.
        - {name: nri, hostPath: {path: {{ quote .Values.nri.folder }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if .Values.daemon.enabled }}
        - {name: state, hostPath: {path: /var/lib/varek, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
        {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
