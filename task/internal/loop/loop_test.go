package loop

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func directly(turn func()) { turn() }

func TestJobsRunInOrderAndWaitForConditionsOrTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(SystemClock{}, nil)
		var told []string
		var changed Cond
		value := 0
		await := func(name string, want int) {
			l.Go(name, directly, func() {
				if !l.Await(time.Now().Add(time.Second), func() bool { return value == want }, &changed) {
					name += " gave up"
				}
				told = append(told, name)
			})
		}
		l.Do(func() {
			await("a", 1)
			await("b", 2)
			await("c", 1)
			await("d", 0)
		})
		l.Do(func() { value = 1; changed.Signal() })
		time.Sleep(2 * time.Second)
		l.Stop(func() {
			assert.Equal(t, []string{"d", "a", "c", "b gave up"}, told)
			assert.Empty(t, changed.waiters)
		})
	})
}

func TestPanicNamesItsJobAndStopsTheRestWhereTheyWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // fails if a job's goroutine is left
		var blamed string
		l := New(SystemClock{}, func(job string, _ any, _ []byte) { blamed = job })
		l.Do(func() {
			l.Go("waiting", directly, func() {
				l.Await(time.Time{}, func() bool { return false })
				t.Error("a job went on after the loop had stopped")
			})
			l.Go("faulty", directly, func() { panic([]int{1}) })
			l.Go("late", directly, func() { t.Error("a job began after the loop had stopped") })
		})
		l.Do(func() { t.Error("a stopped loop ran a function") })
		assert.Equal(t, "faulty", blamed)
	})
}
