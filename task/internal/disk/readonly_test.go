package disk

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	plainSpec     = `{"annotations":{"nerdctl/namespace":"default"},"mounts":[{"options":["rbind","ro"]}]}`
	recursiveSpec = `{"annotations":{"nerdctl/namespace":"default"},"mounts":[{"options":["rbind","rro"]}]}`
	listsRRO      = `echo '{"mountOptions":["ro","rro"]}'`
)

// planOf prepares the plan of a task whose runtime is a script, in which $bundle is the bundle's path.
func planOf(t *testing.T, spec, script string) *work {
	t.Helper()
	task, bin := newRun(t), t.TempDir()
	require.NoError(t, os.WriteFile(task.Bundle.Join("config.json"), []byte(spec), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(bin, "runc"), []byte("#!/bin/sh\nbundle='"+string(task.Bundle)+"'\n"+script), 0o700))
	return &work{Task: &task, env: Env{Path: bin + ":" + os.Getenv("PATH"), Settings: os.DevNull}}
}

func specOf(t *testing.T, w *work) string {
	t.Helper()
	content, err := os.ReadFile(w.Bundle.Join("config.json"))
	require.NoError(t, err)
	return string(content)
}

func TestPlanMakesMountsRecursiveOnlyIfTheRuntimeCan(t *testing.T) {
	require.NoError(t, unix.MountSetattr(-1, "", 0, &unix.MountAttr{}), "this test needs root and Linux 5.12")
	for script, want := range map[string]string{
		listsRRO:                         recursiveSpec,
		`echo '{"mountOptions":["ro"]}'`: plainSpec,
		"echo usage":                     plainSpec,
		listsRRO + "; exit 1":            plainSpec,
	} {
		w := planOf(t, plainSpec, script)
		for range 2 {
			require.NoError(t, errorOf(Plan{}.run(w)), script)
			assert.Nil(t, w.Failure, script)
			assert.Equal(t, want, specOf(t, w), script)
		}
	}
}

func TestPlanRunsNoRuntimeWithoutAMountToChange(t *testing.T) {
	for _, spec := range []string{recursiveSpec, `{"mounts":[{"options":["rbind","ro"]}]}`} {
		w := planOf(t, spec, `touch "$bundle/asked"`)
		require.NoError(t, errorOf(Plan{}.run(w)))
		assert.NoFileExists(t, w.Bundle.Join("asked"))
		assert.Equal(t, spec, specOf(t, w))
	}
}

func TestLatePlanSparesTheNextRunsBundle(t *testing.T) {
	w := planOf(t, plainSpec, `mv "$bundle" "$bundle.old"; cp -r "$bundle.old" "$bundle"; rm -r "$bundle.old"; `+listsRRO)
	require.NoError(t, errorOf(Plan{}.run(w)))
	assert.NotNil(t, w.Failure)
	assert.Equal(t, plainSpec, specOf(t, w))
}

func TestPlanLeavesMountsAloneWithoutMountSetattr(t *testing.T) {
	w := planOf(t, plainSpec, listsRRO)
	// The filter stays with this thread, which ends with the test since it is never unlocked.
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_MOUNT_SETATTR, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	require.Zero(t, errno)

	require.NoError(t, errorOf(Plan{}.run(w)))
	assert.Nil(t, w.Failure)
	assert.Equal(t, plainSpec, specOf(t, w))
}
