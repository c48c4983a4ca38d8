# All that the kubernetes runner needs, in the namespace where its Jobs run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ci-parallel}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
