package integration

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

// BenchmarkLargeLedger measures the real programs on a ledger of ten times the
// default size, which takes 2 GiB of disk. Give it -benchtime 3x.
func BenchmarkLargeLedger(b *testing.B) {
	const size = 500_000
	b.Setenv("SANDBOX_TEST_SLOWDOWN", "30") // A sweep may outlast the usual patience.
	dir := b.TempDir()
	ledgertest.Fill(b, dir, size)
	f := harness.New(b, harness.Options{Settings: fmt.Sprintf("ledger_dir = %q\nledger_max_runs = %d", dir, size-1)})
	f.Run(harness.Container{ID: "resident", Steps: "pause"}, nil)
	f.Must(harness.Until(f.Ctx, func() error { return errorOf(os.Stat(ledgerfile.Dir(dir).Sweep())) }))

	b.Run("sweep", func(b *testing.B) {
		worker, err := f.WorkerPid(f.Ctx)
		require.NoError(b, err)
		for name, pid := range map[string]int{"worker": worker, "server": serverPid(f)} {
			status, err := os.ReadFile(f.ProcPath(pid, "status"))
			require.NoError(b, err)
			kiB, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindSubmatch(status)[1]))
			require.NoError(b, err)
			b.ReportMetric(float64(kiB)/1024, name+"-peak-MiB")
		}
	})
	for i := range size / 100 { // as many as come between two sweeps
		ledgertest.Put(b, dir, ledgertest.Exited(b, ledgertest.HexID("new", i), 0, time.Now().Add(time.Duration(i-size/100)*time.Second)))
	}
	for _, c := range [][]string{
		{"since", "exits", "-A", "--since", "1m"}, {"tail", "exits", "-A", "--tail", "20"},
		{"metrics", "metrics"}, {"all", "exits", "--all-namespaces"},
	} {
		b.Run(c[0], func(b *testing.B) {
			for b.Loop() {
				cmd := f.Command(f.Ctx, "sandboxctl", c[1:]...)
				cmd.Stdout, cmd.Stderr = io.Discard, os.Stderr
				require.NoError(b, cmd.Run())
				b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "peak-MiB")
				b.ReportMetric((cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds(), "CPU-s")
			}
		})
	}
}

// BenchmarkCrashLoop times the programs that need a container's latest run, after no earlier ones, a month of them, and ten months.
func BenchmarkCrashLoop(b *testing.B) {
	for _, earlier := range []int{0, 43_000, 430_000} {
		b.Run(fmt.Sprint("earlier=", earlier), func(b *testing.B) {
			b.Setenv("SANDBOX_TEST_SLOWDOWN", "30") // A sweep may outlast the usual patience.
			f := harness.New(b, harness.Options{Settings: "ledger_max_runs = 500000"})
			task := f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil)
			f.Wait(task)
			record := f.Record("job")
			record.WorkDirID = "another"
			for i := range earlier {
				record.RunID, record.CreatedUptime = fmt.Sprintf("%032x", i), time.Duration(i+1)
				leaveRecord(f, record)
			}
			require.Empty(b, ledgerstore.New(f.LedgerDir()).Maintain(ledgerstore.Retention{}))

			b.Run("recover", func(b *testing.B) {
				f := f.For(b)
				f.Down(syscall.SIGKILL)
				for b.Loop() {
					require.Zero(b, f.Recover())
				}
				f.Up()
			})
			b.Run("wait", func(b *testing.B) {
				for b.Loop() {
					require.Equal(b, "42\n", f.For(b).Output("sandboxctl", "wait", "job"))
				}
			})
			b.Run("proxy", func(b *testing.B) {
				f := f.For(b)
				f.StartProxy()
				container, err := f.ProxyClient().LoadContainer(f.Ctx, "job")
				f.Must(err)
				task, err := container.Task(f.Ctx, nil)
				f.Must(err)
				for b.Loop() {
					f.Must(errorOf(task.Delete(f.Ctx)))
					task, err = container.NewTask(f.Ctx, cio.NullIO)
					f.Must(err)
					f.Must(task.Start(f.Ctx))
					require.EqualValues(b, 42, f.Wait(task).Code)
				}
			})
		})
	}
}
