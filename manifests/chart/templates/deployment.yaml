{{- $image := .Values.image }}
{{- $repository := required "image.repository is required; hack/image builds the image" $image.repository }}
{{- $credentials := .Values.credentials }}
{{- $onHost := not (or $credentials.secretName $credentials.roleARN .Values.eksCluster) }}
{{- range .Values.env }}
{{- $onHost = and $onHost (not (has .name (list "AWS_ACCESS_KEY_ID" "AWS_ROLE_ARN" "AWS_PROFILE" "AWS_CONTAINER_CREDENTIALS_FULL_URI"))) }}
{{- end }}
{{- $onHost = dig "hostNetwork" $onHost .Values.AsMap }}
{{- $replicas := 2 }}
{{- if $onHost }}
{{- /* A node has room for one replica, because each takes the same ports. */}}
{{- $controlPlane := 0 }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if hasKey (.metadata.labels | default dict) "node-role.kubernetes.io/control-plane" }}
{{- $controlPlane = add1 $controlPlane }}
{{- end }}
{{- end }}
{{- $replicas = min 2 (max 1 $controlPlane) }}
{{- end }}
{{- $probeHost := ternary "host: 127.0.0.1, " "" $onHost -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drover
  namespace: kube-system
  labels:
    app.kubernetes.io/name: drover
spec:
  replicas: {{ dig "replicas" $replicas .Values.AsMap }}
  {{- if $onHost }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: drover
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drover
      {{- if not $onHost }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
      {{- end }}
    spec:
      serviceAccountName: drover
      priorityClassName: system-cluster-critical
      {{- if $onHost }}
      hostNetwork: true
      {{- end }}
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
        {{- if and .Values.controlPlaneOnly (not .Values.eksCluster) (not (hasKey .Values.affinity "nodeAffinity")) }}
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
            {{- if $onHost }}
            - --metrics-address={{ ternary "" "127.0.0.1" .Values.podMonitor.enabled }}:18080
            - --health-probe-address=127.0.0.1:18085
            {{- else }}
            - --metrics-address=:8080
            - --health-probe-address=:8085
            {{- end }}
            {{- with .Values.clusterID }}
            - {{ printf "--cluster-id=%s" . | toJson }}
            {{- end }}
            {{- with .Values.eksCluster }}
            - {{ printf "--eks-cluster=%s" . | toJson }}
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
            {{- if $onHost }}
            - {name: metrics, containerPort: 18080, hostPort: 18080}
            - {name: health, containerPort: 18085, hostPort: 18085}
            {{- else }}
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8085}
            {{- end }}
          livenessProbe:
            httpGet: { {{- $probeHost }}path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { {{- $probeHost }}path: /readyz, port: health}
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
