# Written by `moot deploy`, which will not overwrite your edits unless told to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default.deny
spec:
  podSelector: {}
  policyTypes:
    - Ingress
  ingress: []
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gateway
  policyTypes:
    - Ingress
  ingress:
    - ports:
        - port: 8710
        - port: 8712
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: editor
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: editor
  policyTypes:
    - Ingress
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: moot-example
      ports:
        - port: 8711
        - port: 8712
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: counter
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: counter
  policyTypes:
    - Ingress
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: moot-example
      ports:
        - port: 8711
        - port: 8712
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: postgres
  policyTypes:
    - Ingress
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: moot-example
      ports:
        - port: 5432
