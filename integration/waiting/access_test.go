package waiting

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	operators = 4000
	owner     = 4001
	stranger  = 4002
)

var users = map[string]syscall.Credential{
	"root":      {},
	"owner":     {Uid: owner, Gid: owner},
	"primary":   {Uid: 4003, Gid: operators},
	"secondary": {Uid: 4004, Gid: 4004, Groups: append(otherGroups(100), operators)},
	"stranger":  {Uid: stranger, Gid: stranger},
}

func otherGroups(count uint32) (groups []uint32) {
	for i := range count {
		groups = append(groups, 3000+i)
	}
	return groups
}

// admitted lists the users whose ctr gets an answer at address.
func admitted(f *harness.Fixture, address string) map[string]bool {
	names := map[string]bool{}
	for name, credential := range users {
		cmd := exec.CommandContext(f.Ctx, filepath.Join(f.Dir, "ctr"), "--address", address, "namespaces", "list")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &credential}
		if out, err := cmd.CombinedOutput(); err == nil {
			names[name] = true
		} else {
			require.Contains(f.T, string(out), "permission denied", "%s: %v", name, err)
		}
	}
	return names
}

// aclFor encodes the mode 0660 and the same rights for one more user.
func aclFor(uid uint32) []byte {
	const version, nobody, readWrite = 2, ^uint32(0), 6
	const ownerTag, userTag, groupTag, maskTag, otherTag = 0x01, 0x02, 0x04, 0x10, 0x20
	acl, _ := binary.Append(binary.LittleEndian.AppendUint32(nil, version), binary.LittleEndian, []struct {
		Tag, Rights uint16
		ID          uint32
	}{{ownerTag, readWrite, nobody}, {userTag, readWrite, uid}, {groupTag, readWrite, nobody}, {maskTag, readWrite, nobody}, {otherTag, 0, nobody}})
	return acl
}

func TestProxyAdmitsWhomContainerdDoes(t *testing.T) {
	f := newNode(t)
	// The checkout may be closed to other users.
	f.Must(harness.Install(filepath.Join(harness.ToolsDir(), "ctr"), filepath.Join(f.Dir, "ctr")))
	f.StartProxy()
	describe := func(path string) string {
		var s unix.Stat_t
		f.Must(unix.Stat(path, &s))
		acl := make([]byte, 256)
		_, _ = unix.Getxattr(path, "system.posix_acl_access", acl)
		return fmt.Sprintf("%d:%d %o %x", s.Uid, s.Gid, s.Mode, acl)
	}
	requireAdmitted := func(names ...string) {
		t.Helper()
		want := map[string]bool{}
		for _, name := range names {
			want[name] = true
		}
		f.Eventually("the permissions are copied", func() bool { return describe(f.Address()) == describe(f.ProxyAddress()) })
		require.Equal(t, want, admitted(f, f.Address()), "containerd")
		require.Equal(t, want, admitted(f, f.ProxyAddress()), "the proxy")
	}

	requireAdmitted("root")
	f.Must(os.Chown(f.Address(), owner, operators))
	requireAdmitted("root", "owner", "primary", "secondary")
	f.Must(unix.Setxattr(f.Address(), "system.posix_acl_access", aclFor(stranger), 0))
	requireAdmitted("root", "owner", "primary", "secondary", "stranger")

	// The proxy's socket is in another directory, so its permissions cannot show this.
	dir := filepath.Dir(f.Address())
	f.Must(os.Chown(dir, 0, operators))
	f.Must(os.Chmod(dir, 0o710))
	requireAdmitted("root", "primary", "secondary")

	// A member of the group is held in an outage like anybody else.
	f.Down(syscall.SIGTERM)
	held := exec.CommandContext(f.Ctx, filepath.Join(f.Dir, "ctr"), "--address", f.ProxyAddress(), "namespaces", "create", "late")
	held.SysProcAttr = &syscall.SysProcAttr{Credential: new(users["primary"])}
	// Otherwise ctr's first call, the one that is held, asks for those warnings.
	held.Env = []string{"CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=true"}
	var refusal harness.Buffer
	held.Stderr = &refusal
	f.Must(held.Start())
	cmd := exec.CommandContext(f.Ctx, filepath.Join(f.Dir, "ctr"), "--address", f.ProxyAddress(), "--timeout", "1s", "namespaces", "list")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: new(users["primary"])}
	out, _ := cmd.CombinedOutput()
	assert.Contains(t, string(out), "deadline exceeded")

	// containerd comes back with a socket for root alone, so the held call must not reach it.
	f.Up()
	assert.Error(t, held.Wait())
	assert.Contains(t, refusal.String(), "permission denied")
	requireAdmitted("root")
}
