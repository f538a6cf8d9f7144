package backend

// Labels on the daemon's objects. They are stored state: their names and values never change.
const (
	// LabelOwner holds the root directory of the server that made the container.
	LabelOwner = "io.criserver.owner"
	// LabelRole holds RolePause, RoleContainer or RoleScratch.
	LabelRole = "io.criserver.role"
	// LabelKey holds Ref.Key. A pause container has its pod's key.
	LabelKey = "io.criserver.key"
	// LabelPodKey and LabelPodID tie a container to its pod.
	LabelPodKey = "io.criserver.pod.key"
	LabelPodID  = "io.kubernetes.sandbox.id"
	// LabelIdentity holds the CRI names as JSON, so that a container whose record is lost can be listed and removed.
	LabelIdentity = "io.criserver.identity"
)

// The values of LabelRole.
const (
	RolePause     = "pause"
	RoleContainer = "container"
	// RoleScratch marks a container that a backend makes to read an image. The core removes any that is listed.
	RoleScratch = "scratch"
)

// LabelAnnotationPrefix comes before the key of an annotation that Docker holds as a label.
const LabelAnnotationPrefix = "annotation."

// Labels that kubelet sets, and that monitoring agents read from the daemon.
const (
	LabelPodName       = "io.kubernetes.pod.name"
	LabelPodNamespace  = "io.kubernetes.pod.namespace"
	LabelPodUID        = "io.kubernetes.pod.uid"
	LabelContainerName = "io.kubernetes.container.name"
)
