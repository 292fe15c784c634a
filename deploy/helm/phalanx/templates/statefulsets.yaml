{{- /* One StatefulSet per node: the pods of a shared one would all have to mount every key. */}}
{{- range $node := .Values.nodes }}
{{- $data := get $.Values.data $node }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.Release.Name }}-{{ $node }}
spec:
  serviceName: {{ $.Release.Name }}
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/instance: {{ $.Release.Name }}
      app.kubernetes.io/component: {{ $node | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: node
          image: {{ $.Values.image | quote }}
          args:
            - run
            - /site/run.toml
            - --as={{ $node }}
            - --key=/key/key
            - --out=/state
            - --listen=[::]:7000
            - --stay
            {{- if and $data $.Values.dataFile }}
            - {{ printf "--data=/data/%s" $.Values.dataFile | quote }}
            {{- end }}
            {{- if $.Values.metrics }}
            - --metrics=0.0.0.0:9464
            {{- end }}
            {{- range $.Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7000 }
          # Kubernetes's own gRPC probe has no client certificate, so it cannot pass mutual TLS.
          startupProbe:
            exec: &status { command: [phalanx, status, /state, --json] }
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe: { exec: *status, timeoutSeconds: 5 }
          livenessProbe: { exec: *status, timeoutSeconds: 5, failureThreshold: 6 }
          resources: {{ toJson $.Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: site, mountPath: /site, readOnly: true }
            - { name: key, mountPath: /key, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
            {{- if $data }}
            - { name: data, mountPath: /data, readOnly: true }
            {{- end }}
      volumes:
        - name: site
          configMap: { name: {{ $.Values.runConfigMap | default (printf "%s-run" $.Release.Name) | quote }} }
        - name: key
          secret: { secretName: {{ $.Release.Name }}-{{ $node }}-key, defaultMode: 0440 }
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $.Values.sharedMemory | quote }} } }
        {{- if $data }}
        - {{ merge (dict "name" "data") $data | toJson }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: {{ $.Values.storage | quote }} }
{{- end }}
