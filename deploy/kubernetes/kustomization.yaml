# Written by `moot deploy`, which will not overwrite your edits unless told to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moot-example
resources:
  - namespace.yaml
  - network.yaml
  - postgres.yaml
  - gateway.yaml
  - agent-editor.yaml
  - agent-counter.yaml
secretGenerator:
  - name: gateway-keys
    files:
      - .moot/keys/gateway.pem
      - .moot/keys/mesh.ca
  - name: gateway-env
    envs:
      - .moot/env/gateway.env
  - name: editor-keys
    files:
      - .moot/keys/editor.pem
  - name: editor-env
    envs:
      - .moot/env/editor.env
  - name: counter-keys
    files:
      - .moot/keys/counter.pem
  - name: counter-env
    envs:
      - .moot/env/counter.env
  - name: postgres
    files:
      - .moot/postgres/password
  - name: databases
    files:
      - .moot/postgres/databases.sql
configMapGenerator:
  - name: enrolled
    files:
      - .moot/trusted/gateway.json
      - .moot/trusted/editor.json
      - .moot/trusted/counter.json
  - name: gateway-key
    files:
      - .moot/trusted/gateway.json
  - name: mesh-ca
    files:
      - .moot/tls/ca.crt
