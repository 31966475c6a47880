package ledgerfile

import (
	"cmp"
	"strings"
)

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
	// Owner is the name of the pod's Deployment, StatefulSet, DaemonSet, CronJob or Job.
	Owner string `json:"owner,omitempty"`
}

// Clipped returns the identity as a record holds it.
func (i Identity) Clipped() Identity {
	for _, name := range []*string{&i.PodNamespace, &i.PodName, &i.PodUID, &i.ContainerName, &i.Owner} {
		*name = clip(*name, maxPodName)
	}
	i.Image = clip(i.Image, maxName)
	return i
}

// OwnerOf returns the name of a pod's owner, or "". Where none was recorded, as by earlier
// releases, it knows only a Deployment's pods, whose names nobody would choose by hand.
func OwnerOf(i Identity) string {
	// Kubernetes makes a template's hash and a name's random end of these characters.
	const hashLetters, randomLetters = "456789bcdf", "bcdfghjklmnpqrstvwxz2456789"
	words := strings.Split(i.PodName, "-")
	if n := len(words) - 2; i.Owner == "" && n > 0 {
		hash, random := words[n], words[n+1]
		if len(hash) >= 8 && strings.Trim(hash, hashLetters) == "" && len(random) == 5 && strings.Trim(random, randomLetters) == "" {
			return strings.Join(words[:n], "-")
		}
	}
	return i.Owner
}

// Workload is what the runs of one thing share: a container in the pods of one owner or
// in a pod that has none, the containers that have had one name, or the runs of one ID.
type Workload struct{ Namespace, PodNamespace, Owner, Name string }

// WorkloadOf returns the workload that a run belongs to.
func WorkloadOf(r Record) Workload {
	switch {
	case r.PodName != "":
		return Workload{r.Namespace, r.PodNamespace, cmp.Or(OwnerOf(r.Identity), r.PodName), r.ContainerName}
	case r.Name != "":
		return Workload{Namespace: r.Namespace, Name: r.Name}
	default:
		return Workload{Namespace: r.Namespace, Name: r.ID}
	}
}
