# The node checks all this again. Here the pod's author hears of it at once, and the profile is in place even
# while the node's plugin is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "varek.named" (list . "fit") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
    - name: annotated
      expression: object.metadata.?annotations.orValue({}).exists(key, key.startsWith('varek.dev/'))
  variables:
    - name: annotations
      expression: object.metadata.annotations
    - name: containers
      expression: >-
        dyn(object.spec.containers) + dyn(object.spec.?initContainers.orValue([]))
        + dyn(object.spec.?ephemeralContainers.orValue([]))
  validations:
    - expression: >-
        variables.annotations.all(key, !key.startsWith('varek.dev/')
          || key in ['varek.dev/policy', 'varek.dev/plan', 'varek.dev/plan-sha256', 'varek.dev/on-behalf-of'])
      message: the varek.dev annotations are policy, plan, plan-sha256 and on-behalf-of
    - expression: "'varek.dev/policy' in variables.annotations"
      message: name a VarekPolicy in the annotation varek.dev/policy
    - expression: >-
        ['varek.dev/policy', 'varek.dev/plan', 'varek.dev/on-behalf-of'].all(key, !(key in variables.annotations)
          || size(variables.annotations[key]) <= 253
          && variables.annotations[key].matches('^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$'))
      message: a varek.dev annotation must be the name of an object in the pod's namespace
    - expression: >-
        !('varek.dev/plan-sha256' in variables.annotations) || 'varek.dev/plan' in variables.annotations
        && variables.annotations['varek.dev/plan-sha256'].matches('^[0-9a-fA-F]{64}$')
      message: varek.dev/plan-sha256 must be 64 hex digits, beside varek.dev/plan
    - expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false)
        && !object.spec.?hostIPC.orValue(false)
      message: leave hostNetwork, hostPID and hostIPC off
    - expression: >-
        !object.spec.?shareProcessNamespace.orValue(false)
        && variables.containers.all(c, c.?targetContainerName.orValue('') == '')
      message: leave shareProcessNamespace and targetContainerName off
    - expression: >-
        object.spec.dnsPolicy == 'ClusterFirst' && size(object.spec.?dnsConfig.?nameservers.orValue([])) == 0
      message: use dnsPolicy ClusterFirst, with no nameservers of the pod's own
    - expression: object.spec.?hostUsers.orValue(true) == true
      message: leave hostUsers on
    - expression: object.spec.?volumes.orValue([]).all(volume, !has(volume.hostPath))
      message: use no hostPath volume
    - expression: >-
        !variables.annotations.exists(key, key.matches('{{ include "varek.runtimeAnnotation" . }}'))
      message: leave the runtime's own annotations, such as io.kubernetes.cri.* and run.oci.*, to the runtime
    - expression: >-
        !has(object.spec.runtimeClassName) || object.spec.runtimeClassName in {{ toJson .Values.runtimeClasses }}
      message: leave runtimeClassName out, or have it listed in the chart's runtimeClasses
    {{- /* What each container c must meet, and what to do if it does not. */}}
    {{- $profile := "c.?securityContext.?seccompProfile.or(object.spec.?securityContext.?seccompProfile)" }}
    {{- $user := "c.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser)" }}
    {{- $nonRoot := "c.?securityContext.?runAsNonRoot.or(object.spec.?securityContext.?runAsNonRoot)" }}
    {{- range list
      (list (printf "%s.?localhostProfile.orValue('') == 'varek/unsupervised.json'" $profile)
        "name the Localhost seccomp profile varek/unsupervised.json")
      (list (printf "%s.hasValue() ? %s.value() != 0 : %s.orValue(false)" $user $user $nonRoot)
        "set runAsNonRoot, or a runAsUser other than 0")
      (list "'ALL' in c.?securityContext.?capabilities.?drop.orValue([]) && size(c.?securityContext.?capabilities.?add.orValue([])) == 0"
        "drop ALL capabilities, and add none")
      (list "!c.?securityContext.?allowPrivilegeEscalation.orValue(true) && !c.?securityContext.?privileged.orValue(false)"
        "set allowPrivilegeEscalation to false")
      (list "c.?securityContext.?readOnlyRootFilesystem.orValue(false)"
        "set readOnlyRootFilesystem")
      (list "c.?volumeMounts.orValue([]).all(mount, mount.?mountPropagation.orValue('None') == 'None')"
        "leave mountPropagation off")
      (list "size(c.?command.orValue([])) > 0 && c.command[0].startsWith('/')"
        "give a command that starts with an absolute path")
    }}
    - expression: {{ printf "variables.containers.all(c, %s)" (first .) | quote }}
      messageExpression: {{ printf "'container ' + variables.containers.filter(c, !(%s))[0].name + ': %s'" (first .) (last .) | quote }}
    {{- end }}
---
{{ include "varek.binding" (list . "fit") }}
