# Written by `moot deploy`, which will not overwrite your edits unless told to.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: counter
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: counter
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: counter
        app.kubernetes.io/part-of: moot-example
    spec:
      terminationGracePeriodSeconds: 10
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: counter
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: counter
          image: moot-example:dev
          args:
            - serve
            - ./moot.toml:counter
          env:
            - name: MOOT_HOST
              value: "0.0.0.0"
            - name: MOOT_PORT
              value: "8711"
            - name: MOOT_AUTH
              value: 'true'
            - name: MOOT_TLS
              value: 'true'
            - name: MOOT_GRPC_PORT
              value: "8712"
            - name: MOOT_JOIN
              value: https://gateway:8710
          envFrom:
            - secretRef:
                name: counter-env
          ports:
            - name: http
              containerPort: 8711
            - name: grpc
              containerPort: 8712
          startupProbe:
            httpGet:
              path: /healthz
              port: http
              scheme: HTTPS
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
              scheme: HTTPS
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
              scheme: HTTPS
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests:
              cpu: "250m"
              memory: "256Mi"
            limits:
              memory: "1Gi"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop:
                - ALL
          volumeMounts:
            - name: state
              mountPath: /var/lib/moot
            - name: counter-keys
              mountPath: /var/lib/moot/keys
              readOnly: true
            - name: gateway-key
              mountPath: /var/lib/moot/trusted
              readOnly: true
            - name: tls
              mountPath: /var/lib/moot/tls
            - name: mesh-ca
              mountPath: /var/lib/moot/tls/ca.crt
              subPath: ca.crt
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: state
          emptyDir: {}
        - name: counter-keys
          secret:
            secretName: counter-keys
            defaultMode: 288
        - name: gateway-key
          configMap:
            name: gateway-key
        - name: tls
          emptyDir: {}
        - name: mesh-ca
          configMap:
            name: mesh-ca
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: counter
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: counter
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: counter
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: counter
  minReplicas: 2
  maxReplicas: 6
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 200
