//go:build install

package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const versionFile = "internal/build/version/VERSION"

// A repository is a git checkout with a history of the test's making.
type repository struct {
	t   *testing.T
	dir string
}

// newRepository starts with some of this checkout's files, at version 0.3.0.
func newRepository(t *testing.T, dir string, paths ...string) repository {
	t.Helper()
	run(t, checkout(t), "sh", append([]string{"-ec", `mkdir -p "$0"; git ls-files -z --cached --others --exclude-standard -- "$@" |
		tar --null --ignore-failed-read -T - -cf - | tar -C "$0" -xf -`, dir}, paths...)...)
	r := repository{t, dir}
	r.git("init", "--quiet")
	r.write(versionFile, "0.3.0\n")
	return r
}

func (r repository) git(args ...string) string {
	r.t.Helper()
	return run(r.t, r.dir, "git", append([]string{"-c", "user.name=test", "-c", "user.email=test@example.com"}, args...)...)
}

func (r repository) write(name, content string) {
	r.t.Helper()
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(content), 0o644))
}

// commit returns the start of the new commit's hash.
func (r repository) commit(at string) string {
	r.t.Helper()
	r.t.Setenv("GIT_COMMITTER_DATE", at)
	r.git("add", "--all")
	r.git("commit", "--quiet", "--allow-empty", "--message", at)
	return r.git("rev-parse", "HEAD")[:12]
}

func (r repository) version() string {
	r.t.Helper()
	return run(r.t, r.dir, "packaging/version.sh")
}

func TestVersionsFollowHistory(t *testing.T) {
	r := newRepository(t, t.TempDir(), ".gitattributes", "packaging/version.sh", "internal/build/version")
	r.write("go.mod", "module "+module+"\ngo 1.26\n")
	r.write("main.go", `package main; import ("fmt"; "`+module+`/internal/build/version"); func main() { fmt.Print(version.Version) }`)
	t.Setenv("GOBIN", t.TempDir())
	// That of a build before there was a file.
	history := []string{"0.0.0+unknown"}
	everyWayGives := func(want string) {
		t.Helper()
		history = append(history, want)
		assert.Equal(t, want, r.version())
		run(t, r.dir, "go", "install", "-buildvcs=true", ".")
		assert.Equal(t, want, run(t, r.dir, os.Getenv("GOBIN")+"/sandboxshim"), "go install")
		assert.Equal(t, want, run(t, r.dir, "sh", "-ec", `git archive HEAD | tar -xC "$0"; "$0/packaging/version.sh"`, t.TempDir()), "git archive")
	}

	everyWayGives("0.3.0-dev.20260102030405.0.g" + r.commit("2026-01-02T05:04:05+02:00"))
	for range 10 {
		r.commit("2026-01-02T03:04:05Z")
		history = append(history, r.version())
	}
	assert.Contains(t, r.version(), ".20260102030405.10.g")
	everyWayGives("0.3.0-dev.20260103000000.0.g" + r.commit("2026-01-03T00:00:00Z"))
	r.commit("2026-01-04T00:00:00Z")
	r.git("tag", "--annotate", "--message", "release", "v0.3.0")
	r.git("tag", "steady/v0.3.0")
	everyWayGives("0.3.0")

	r.write(versionFile, "0.3.0\r\n")
	edited := r.version()
	r.write(versionFile, "\ufeff0.3.0\r\n")
	assert.NotEqual(t, edited, r.version(), "two edits of one commit")
	history = append(history, edited)
	everyWayGives("0.3.1-dev.20260105000000.0.g" + r.commit("2026-01-05T00:00:00Z"))
	r.write(versionFile, "\ufeff0.10.0\r\n")
	everyWayGives("0.10.0-dev.20260106000000.0.g" + r.commit("2026-01-06T00:00:00Z"))

	for i := range history[1:] {
		// nfpm writes a pre-release with a tilde.
		older, newer := strings.Replace(history[i], "-", "~", 1), strings.Replace(history[i+1], "-", "~", 1)
		run(t, ".", "dpkg", "--compare-versions", older, "lt", newer)
		assert.Equal(t, "-1", run(t, ".", "rpm", "--eval", `%{lua:print(rpm.vercmp("`+older+`", "`+newer+`"))}`), "%s and %s", older, newer)
	}
}

func TestVersionThatCannotNameAPackage(t *testing.T) {
	for _, bad := range []string{"", "latest", "1.2", "1.2.3 beta", "1.2.3-4-gabc1234"} {
		cmd := exec.Command("packaging/dist.sh", t.TempDir())
		cmd.Dir, cmd.Env = checkout(t), append(os.Environ(), "VERSION="+bad)
		out, err := cmd.CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(out), "VERSION is '"+bad+"'")
	}
}

// The modules have no tags yet, so the proxy cannot serve them.
func TestDocumentedReplacements(t *testing.T) {
	parent := t.TempDir()
	require.NoError(t, os.Symlink(checkout(t), filepath.Join(parent, "sandboxshim")))
	user := repository{t, filepath.Join(parent, "user")}
	require.NoError(t, os.Mkdir(user.dir, 0o755))
	lines := regexp.MustCompile(`(?m)^replace .*\n`).FindAllString(read(t, filepath.Join(checkout(t), "docs/waiting.md")), -1)
	user.write("go.mod", "module example.com/user\n"+strings.Join(lines, ""))
	user.write("user.go", `package user; import (_ "`+module+`/reattach"; _ "`+module+`/steady")`)
	run(t, user.dir, "go", "mod", "tidy")
	assert.Equal(t, module+"/reattach\n"+module+"/steady", run(t, user.dir, "go", "list", "-f", `{{join .Imports "\n"}}`))
}
