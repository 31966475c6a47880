package ledgerfile

// Identity says whose container a run was. A field is empty if it is not known.
// The JSON names are promised to scripts.
type Identity struct {
	PodNamespace string `json:"pod_namespace,omitempty"`
	PodName      string `json:"pod_name,omitempty"`
	PodUID       string `json:"pod_uid,omitempty"`
	// ContainerName is the name in the pod, or the one that Docker or nerdctl gave.
	ContainerName string `json:"container_name,omitempty"`
	// Attempt is the kubelet's restart count, which starts at 0.
	Attempt *uint32 `json:"attempt,omitempty"`
	Image   string  `json:"image,omitempty"`
	// Pause marks the container that holds a pod's namespaces.
	Pause bool `json:"pause,omitempty"`
}

// Clipped returns the identity as a record holds it.
func (i Identity) Clipped() Identity {
	for _, name := range []*string{&i.PodNamespace, &i.PodName, &i.PodUID, &i.ContainerName} {
		*name = clip(*name, maxPodName)
	}
	i.Image = clip(i.Image, maxName)
	return i
}

// Workload is what the runs of one thing share: the attempts of a pod's
// container, the containers that have had one name, or the runs of one ID.
type Workload struct{ Namespace, PodNamespace, PodName, Name string }

// Workload returns the workload that the run belongs to.
func (r Record) Workload() Workload {
	switch {
	case r.PodName != "":
		return Workload{r.Namespace, r.PodNamespace, r.PodName, r.ContainerName}
	case r.Name != "":
		return Workload{Namespace: r.Namespace, Name: r.Name}
	default:
		return Workload{Namespace: r.Namespace, Name: r.ID}
	}
}
