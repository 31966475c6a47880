package bundle

import (
	"cmp"
	"strconv"
	"strings"
	"time"
)

// Kubernetes names a pod by a prefix and a random end, and cuts the prefix to fit.
const (
	randomEnd        = 5
	maxGeneratedName = 63
)

// PodOwner returns the name of a pod's owner, or "". The kubelet passes on
// no owner reference, but each controller marks its pods with a label.
func PodOwner(pod string, labels map[string]string, now time.Time) string {
	prefix := pod[:max(len(pod)-randomEnd, 0)]
	switch job, hash := cmp.Or(labels["batch.kubernetes.io/job-name"], labels["job-name"]), labels["pod-template-hash"]; {
	case job != "":
		return cronJobOr(job, now)
	case labels["statefulset.kubernetes.io/pod-name"] != "":
		return pod[:max(strings.LastIndex(pod, "-"), 0)]
	case hash != "":
		return ownerIn(prefix, "-"+hash+"-")
	case labels["pod-template-generation"] != "": // a DaemonSet
		return ownerIn(prefix, "-")
	}
	return ""
}

// ownerIn returns what a controller has put before tail in a name's prefix.
func ownerIn(prefix, tail string) string {
	if owner, whole := strings.CutSuffix(prefix, tail); whole {
		return owner
	} else if len(prefix) != maxGeneratedName-randomEnd {
		return ""
	}
	for !strings.HasSuffix(prefix, tail) {
		tail = tail[:len(tail)-1]
	}
	return strings.TrimSuffix(prefix, tail)
}

// cronJobOr returns the name of a Job's CronJob, if it has one. The Job's own
// name then ends in the time for which it was scheduled, in minutes since 1970.
func cronJobOr(job string, now time.Time) string {
	const year = 365 * 24 * time.Hour // A suspended CronJob may make up for its last schedule that late.
	dash := strings.LastIndex(job, "-")
	minutes, err := strconv.ParseInt(job[dash+1:], 10, 32)
	if dash > 0 && err == nil && now.Sub(time.Unix(minutes*60, 0)).Abs() < year {
		return job[:dash]
	}
	return job
}
