package waiting

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func report(b *testing.B, name string, samples []time.Duration) {
	slices.Sort(samples)
	b.ReportMetric(float64(samples[len(samples)/2].Microseconds()), name+"-median-µs")
	b.ReportMetric(float64(samples[len(samples)*99/100].Microseconds()), name+"-p99-µs")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkProxy alternates calls to containerd with the same calls through the proxy.
func BenchmarkProxy(b *testing.B) {
	f := harness.New(b, harness.Options{})
	f.StartProxy()
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 0"}, nil))
	direct, err := containerd.New(f.Address())
	f.Must(err)
	defer direct.Close()
	clients := map[string]*containerd.Client{"direct": direct, "proxy": f.ProxyClient()}

	for name, call := range map[string]func(tasks.TasksClient) (any, error){
		"Get":  func(c tasks.TasksClient) (any, error) { return c.Get(f.Ctx, &tasks.GetRequest{ContainerID: "job"}) },
		"Wait": func(c tasks.TasksClient) (any, error) { return c.Wait(f.Ctx, &tasks.WaitRequest{ContainerID: "job"}) },
	} {
		b.Run(name, func(b *testing.B) {
			samples := map[string][]time.Duration{}
			for b.Loop() {
				for route, client := range clients {
					began := time.Now()
					_, err := call(client.TaskService())
					samples[route] = append(samples[route], time.Since(began))
					f.For(b).Must(err)
				}
			}
			for route := range clients {
				report(b, route, samples[route])
			}
		})
	}
}

// BenchmarkSteadyReturn measures from containerd's first answer to the delivery of
// an exit. The outage is long enough for gRPC's own backoff to have reached seconds.
func BenchmarkSteadyReturn(b *testing.B) {
	const outage = 6 * time.Second
	f := harness.New(b, harness.Options{})
	var samples []time.Duration
	for b.Loop() {
		f := f.For(b)
		trigger := time.Now().Format("150405")
		task := f.Run(harness.Container{ID: trigger, Steps: "await " + trigger}, nil)
		c := f.Controller(harness.ControllerPath(), "-steady", "-keep", trigger)
		f.Down(syscall.SIGKILL)
		end(f, trigger, task)
		time.Sleep(outage)
		answered := make(chan time.Time)
		go func() {
			_, _ = f.Client.IsServing(f.Ctx)
			answered <- time.Now()
		}()
		delivered := make(chan error)
		var at time.Time
		go func() {
			_, err := c.Next()
			at = time.Now()
			delivered <- err
		}()
		f.Up()
		f.Must(<-delivered)
		samples = append(samples, at.Sub(<-answered))
	}
	report(b, "delay", samples)
}
