{{- $image := .Values.image }}
{{- $repository := required "image.repository is required; hack/image builds the image" $image.repository }}
{{- $credentials := .Values.credentials -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drover
  namespace: kube-system
  labels:
    app.kubernetes.io/name: drover
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: drover
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drover
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: drover
      priorityClassName: system-cluster-critical
      # The cluster's own DNS may be waiting for the workers that drover has yet to launch.
      dnsPolicy: Default
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        {{- range $kind, $rules := .Values.affinity }}
        {{ $kind }}: {{ toJson $rules }}
        {{- end }}
        {{- if and .Values.controlPlaneOnly (not (hasKey .Values.affinity "nodeAffinity")) }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        {{- end }}
        {{- if not (hasKey .Values.affinity "podAntiAffinity") }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: drover
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: drover
          {{- if $image.digest }}
          image: {{ printf "%s@%s" $repository $image.digest | toJson }}
          {{- else }}
          image: {{ printf "%s:%s" $repository ($image.tag | default .Chart.AppVersion) | toJson }}
          {{- end }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args:
            - run
            - --metrics-address=:8080
            - --health-probe-address=:8085
            {{- with .Values.clusterID }}
            - {{ printf "--cluster-id=%s" . | toJson }}
            {{- end }}
            {{- with .Values.watchNamespaces }}
            - {{ join "," . | printf "--watch-namespace=%s" | toJson }}
            {{- end }}
            {{- range .Values.flags }}
            - {{ toJson . }}
            {{- end }}
          {{- if or $credentials.secretName $credentials.roleARN .Values.env }}
          env:
            {{- with $credentials.secretName }}
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {{ dict "name" . "key" $credentials.accessKeyIDKey | toJson }}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {{ dict "name" . "key" $credentials.secretAccessKeyKey | toJson }}
            {{- end }}
            {{- with $credentials.roleARN }}
            - name: AWS_ROLE_ARN
              value: {{ toJson . }}
            - name: AWS_WEB_IDENTITY_TOKEN_FILE
              value: /var/run/secrets/aws/token
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8085}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- if $credentials.roleARN }}
          volumeMounts:
            - {name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true}
      volumes:
        - name: aws-token
          projected:
            sources:
              - serviceAccountToken: {audience: sts.amazonaws.com, path: token}
      {{- end }}
