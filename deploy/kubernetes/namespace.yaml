# Written by `moot deploy`, which will not overwrite your edits unless told to.
apiVersion: v1
kind: Namespace
metadata:
  name: moot-example
  labels:
    pod-security.kubernetes.io/enforce: restricted
