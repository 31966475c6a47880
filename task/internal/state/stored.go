package state

import (
	"cmp"
	"encoding/json"
	"fmt"
)

// Format is the newest format that this build reads, and the one it writes. A format is JSON
// with its number. Within one, fields are only added, and their zero values mean what their absence meant.
const Format = 1

// storedAs has the statuses that format 1 has no word for. Other fields tell them
// apart, and the keeper reports an exit again until it is settled.
var storedAs = map[Status]Status{
	Mounting: Creating, Unmounting: Creating, Undoing: Creating, Aborted: Created, Settling: Running,
	Flushing: Stopped, Withholding: Stopped, Withheld: Stopped, Recovered: Stopped, Tombstone: Deleted,
}

// Stored returns the status as it is stored, and as sandboxctl shows it.
func (s Status) Stored() Status { return cmp.Or(storedAs[s], s) }

type stored[T any] struct {
	Format int `json:"format"`
	State  T   `json:"state"`
}

// storedTask adds the flags that stand for statuses. In the JSON, its Init takes the place of Task.Init.
type storedTask struct {
	Task
	Init struct {
		Process
		Withheld bool `json:"withheld,omitempty"`
	} `json:"init"`
	Mounted bool `json:"mounted,omitempty"`
}

// status returns the one that the task had when it was stored.
func (t *storedTask) status() Status {
	switch word := t.Init.Status; {
	case word == Creating && !t.Mounted && t.Failure != nil:
		return Unmounting
	case word == Creating && !t.Mounted:
		return Mounting
	case word == Creating && t.Failure != nil:
		return Undoing
	case word == Stopped && t.Init.Withheld:
		return Withheld
	case word == Stopped && t.IsRecovered():
		return Recovered
	case word == Deleted && t.Init.Call == 0:
		return Tombstone
	default:
		return word
	}
}

// Encode returns the stored form of a task or an exec.
func Encode[T Task | Process](v *T) []byte {
	var form any
	switch v := any(*v).(type) {
	case Task:
		t := storedTask{Task: v, Mounted: v.Init.Status != Mounting && v.Init.Status != Unmounting}
		t.Init.Process, t.Init.Withheld = v.Init, v.Init.Status.IsWithheld()
		t.Init.Status, form = v.Init.Status.Stored(), &t
	case Process:
		v.Status = v.Status.Stored()
		form = &v
	}
	b, err := json.Marshal(stored[any]{Format, form})
	if err != nil {
		panic(err) // these types have no value that JSON cannot hold
	}
	return b
}

// Decode reads the stored form.
func Decode[T Task | Process | Owner](b []byte) (*T, error) {
	v := new(T)
	var form any = v
	if _, isTask := form.(*Task); isTask {
		form = new(storedTask)
	}
	s := stored[any]{State: form}
	switch err := json.Unmarshal(b, &s); {
	case s.Format > Format:
		return nil, fmt.Errorf("task state has format %d, and this version reads up to %d", s.Format, Format)
	case err != nil:
		return nil, fmt.Errorf("damaged task state: %w", err)
	case s.Format < 1:
		return nil, fmt.Errorf("damaged task state: format %d", s.Format)
	}
	switch form := form.(type) {
	case *storedTask:
		form.Task.Init = form.Init.Process
		form.Task.Init.Status = form.status()
		*any(v).(*Task) = form.Task
	case *Process:
		if form.Status == Created && form.Exit != nil {
			form.Status = Aborted
		}
	}
	return v, nil
}
