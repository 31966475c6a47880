package settings

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func write(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

const (
	ourSpelling = `binary_name = "crun"
root = "/run/crun"
systemd_cgroup = true
no_pivot_root = true
no_new_keyring = true
shim_cgroup = "/shims"
io_uid = 1000
io_gid = 1001
criu_image_path = "/criu/image"
criu_work_path = "/criu/work"
`
	runcSpelling = `BinaryName = "crun"
Root = "/run/crun"
SystemdCgroup = true
NoPivotRoot = true
NoNewKeyring = true
ShimCgroup = "/shims"
IoUid = 1000
IoGid = 1001
CriuImagePath = "/criu/image"
CriuWorkPath = "/criu/work"
`
	nodeWide = `ledger_dir = "/var/ledger" # a comment
ledger_max_age = "7d"
ledger_max_runs = 1_000
ledger_wait = "20ms"
spool_limit = "1GiB"
spool_total_limit = "2GiB"
spool_min_free = "3GiB"
`
)

func everyOption() Runtime {
	return Runtime{
		BinaryName: "crun", Root: "/run/crun", ShimCgroup: "/shims",
		CriuImagePath: "/criu/image", CriuWorkPath: "/criu/work",
		SystemdCgroup: new(true), NoPivotRoot: true, NoNewKeyring: true, IoUID: 1000, IoGID: 1001,
	}
}

func mapKeys(document string, f func(string) string) string {
	var b strings.Builder
	for line := range strings.Lines(document) {
		name, value, _ := strings.Cut(line, "=")
		b.WriteString(f(name) + "=" + value)
	}
	return b.String()
}

func TestLoadSpellings(t *testing.T) {
	want := Settings{Runtime: everyOption(), LedgerDir: "/var/ledger", LedgerMaxAge: 168 * time.Hour, LedgerMaxRuns: 1000, SpoolLimit: 1 << 30}
	want.SmallSpoolLimit, want.SpoolTotalLimit, want.SpoolMinFree, want.LedgerWait = 1<<30, 2<<30, 3<<30, 20*time.Millisecond
	for name, content := range map[string]string{
		"ours":             ourSpelling + nodeWide,
		"runc's":           runcSpelling + nodeWide,
		"upper case":       mapKeys(ourSpelling+nodeWide, strings.ToUpper),
		"lower case":       mapKeys(runcSpelling+nodeWide, strings.ToLower),
		"BOM":              "\ufeff" + ourSpelling + nodeWide,
		"BOM and CRLF":     "\ufeff" + strings.ReplaceAll(ourSpelling+nodeWide, "\n", "\r\n"),
		"no final newline": strings.TrimSpace(ourSpelling + nodeWide),
	} {
		t.Run(name, func(t *testing.T) {
			got, err := Load(write(t, content))
			require.NoError(t, err)
			assert.Equal(t, want, got)
		})
	}
}

func TestLoadDefaults(t *testing.T) {
	want := Settings{LedgerMaxAge: 720 * time.Hour, LedgerMaxRuns: 50000, SpoolLimit: 67108864, SmallSpoolLimit: 4194304, SpoolTotalLimit: 1073741824}
	for _, path := range []string{write(t, ""), write(t, "\ufeff# nothing\r\n"), os.DevNull, filepath.Join(t.TempDir(), "absent")} {
		got, err := loadIfPresent(path)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestLoadUnits(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"30d": 720 * time.Hour, "1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour, "90m": 90 * time.Minute,
	} {
		got, err := Load(write(t, `ledger_max_age = "`+value+`"`))
		require.NoError(t, err)
		assert.Equal(t, want, got.LedgerMaxAge, value)
	}
	for value, want := range map[string]int64{
		`"64MiB"`: 64 << 20, `"64 mib"`: 64 << 20, `"64M"`: 64 << 20, `"1.5GiB"`: 3 << 29, `"4096"`: 4096, `4096`: 4096,
	} {
		got, err := Load(write(t, "spool_limit = "+value))
		require.NoError(t, err)
		assert.Equal(t, want, got.SpoolLimit, value)
	}
}

func TestLoadNamesFileAndKeyOfABadValue(t *testing.T) {
	for name, values := range map[string][]string{
		"BinaryName":      {`1`, `["runc"]`, `"a\u0000b"`, `runc`},
		"root":            {`"relative"`, `true`},
		"SystemdCgroup":   {`"true"`, `1`, `True`},
		"no_pivot_root":   {`"no"`},
		"io_uid":          {`-1`, `4294967295`, `"0"`, `1.0`, `99999999999999999999`},
		"ledger_dir":      {`"~/ledger"`, `{}`},
		"ledger_max_age":  {`30`, `"30"`, `""`, `"0d"`, `"-1d"`, `"1d-1h"`, `"d"`, `"1h1d"`, `"999999d"`, `"106751d99h"`, `"30 days"`, `30d`},
		"ledger_max_runs": {`0`, `-5`, `"many"`, `1.5`},
		"ledger_wait":     {`20`, `"0s"`, `"1001ms"`, `"1d"`},
		"spool_limit":     {`0`, `-1`, `""`, `"MiB"`, `"64 parsecs"`, `"1e30GiB"`, `"nan B"`, `1.5`},
		"CriuPath":        {`"/bin/criu"`, `[]`},
	} {
		for _, value := range values {
			path := write(t, "no_new_keyring = true\n"+name+" = "+value+"\n")
			got, err := Load(path)
			require.ErrorContains(t, err, path, "%s = %s", name, value)
			require.ErrorContains(t, err, name)
			assert.Equal(t, Default(), got, "half of a bad file was applied")
		}
	}
}

func TestLoadMessages(t *testing.T) {
	for content, want := range map[string]string{
		`spool_limt = 1`: `unknown key "spool_limt"; the keys are binary_name, root,`,
		"SystemdCgroup = true\nsystemd_cgroup = true": `keys "SystemdCgroup" and "systemd_cgroup" are the same setting`,
		"root = \"/a\"\nroot = \"/b\"":                `root`,
		"[ledger]\ndir = \"/a\"":                      `unknown key "ledger": keys stand at the top level`,
		"io_uid = -1\nio_gid = true":                  `got true; key "io_uid": want`,
		"\r\nspool_limit = 64MiB\r\n":                 `line 2, "spool_limit = 64MiB"`,
		"\xff\xfer\x00":                               "save it as UTF-8",
	} {
		path := write(t, content)
		_, err := Load(path)
		require.ErrorContains(t, err, path)
		assert.ErrorContains(t, err, want)
	}
}

func TestLoadUnreadable(t *testing.T) {
	dir := t.TempDir()
	fifo, dangling := filepath.Join(dir, "fifo"), filepath.Join(dir, "link")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	require.NoError(t, os.Symlink("nowhere", dangling))
	for _, path := range []string{dir, fifo, dangling, write(t, strings.Repeat("\n", maxFileSize+1))} {
		_, err := loadIfPresent(path)
		require.ErrorContains(t, err, path)
	}
	_, err := Load(filepath.Join(dir, "absent"))
	assert.ErrorIs(t, err, os.ErrNotExist, "a file that was asked for by name must exist")
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(ourSpelling + nodeWide))
	f.Add([]byte("\ufeff[a.b]\r\nc = 1979-05-27"))
	f.Fuzz(func(t *testing.T, data []byte) {
		s := Default()
		if decode(data, s.keys()) == nil {
			assert.Positive(t, s.LedgerMaxAge)
			assert.Positive(t, s.LedgerMaxRuns)
			assert.Positive(t, s.SpoolLimit)
		}
	})
}
