package main

import (
	"fmt"
	"log"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
)

// A kubeletLog is the file that "kubectl logs" shows. Every 10 seconds it is rotated if it is full.
type kubeletLog struct {
	mu        sync.Mutex
	file      strings.Builder
	checked   time.Time
	rotations int
}

func (k *kubeletLog) Write(text []byte) (int, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.rotate()
	k.file.WriteString(strings.Repeat(" ", linePrefix))
	return k.file.Write(text)
}

func (k *kubeletLog) rotate() {
	if check := time.Now().Truncate(10 * time.Second); check.After(k.checked) {
		if k.checked = check; k.file.Len() >= rotationSize {
			k.file.Reset()
			k.rotations++
		}
	}
}

func (k *kubeletLog) read() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.rotate()
	return k.file.String()
}

func numbered(i int) []byte { return fmt.Appendf(nil, "%01023d\n", i) }

func TestTheLastMiBOfFailuresFollowsARotationOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var kubelet kubeletLog
		l := &podLog{out: &kubelet}
		var want []string
		for i := range rotationSize/(linePrefix+1024) + 1 {
			if l.add(exitline.Line{Failed: i%2 == 0}, numbered(i)); i%2 == 0 {
				want = append(want, string(numbered(i)))
			}
		}
		time.Sleep(time.Hour)
		assert.True(t, strings.Join(want[len(want)-1024:], "") == strings.ReplaceAll(kubelet.read(), " ", ""))
	})
}

func TestAQuietNodesLogAlwaysHasItsFailure(t *testing.T) {
	for name, fill := range map[string]func(*podLog){
		"after a large ledger": func(l *podLog) {
			for i := range 15_000 {
				l.add(exitline.Line{}, numbered(i))
				time.Sleep(time.Millisecond)
			}
		},
		"after many messages": func(l *podLog) {
			for i := range 15_000 {
				log.New(l, "", 0).Printf("%s", numbered(i))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var kubelet kubeletLog
				l := &podLog{out: &kubelet, messages: &kubelet}
				l.add(exitline.Line{Failed: true}, []byte("failure\n"))
				fill(l)
				hoursWithout := 0
				for range 200 {
					for i := range 100 {
						l.add(exitline.Line{}, numbered(i))
					}
					if time.Sleep(time.Hour); !strings.Contains(kubelet.read(), "failure") {
						hoursWithout++
					}
				}
				assert.Zero(t, hoursWithout)
				assert.Equal(t, 3, kubelet.rotations)
			})
		})
	}
}
