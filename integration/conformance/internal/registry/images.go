package registry

import (
	"bytes"
	"fmt"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	passwd = `root:x:0:0:root:/root:/bin/sh
daemon:x:1:1:daemon:/usr/sbin:/bin/false
bin:x:2:2:bin:/bin:/bin/false
sys:x:3:3:sys:/dev:/bin/false
www-data:x:33:33:www-data:/var/www:/bin/false
backup:x:34:34:backup:/var:/bin/false
nobody:x:65534:65534:nobody:/home:/bin/false
`
	group = `root:x:0:
daemon:x:1:
bin:x:2:
sys:x:3:
tty:x:5:
wheel:x:10:root
www-data:x:33:
backup:x:34:
nogroup:x:65534:
`
)

// Programs are the static executables from which the images are made.
type Programs struct {
	Busybox []byte
	Applets []string
	Guest   []byte
}

type file struct {
	name    string // a trailing slash makes a directory
	mode    int64
	content []byte
	link    string // the target of a hard link
}

func text(name, content string) file { return file{name: name, mode: 0o644, content: []byte(content)} }

func script(name, body string) file {
	return file{name: name, mode: 0o755, content: []byte("#!/bin/sh\n" + body + "\n")}
}

// base is the first layer of every image.
func (p Programs) base() []file {
	files := []file{{name: "tmp/", mode: 0o1777}}
	for dir := range strings.FieldsSeq("bin dev etc home proc root run sys usr usr/bin usr/sbin var var/run var/www") {
		files = append(files, file{name: dir + "/", mode: 0o755})
	}
	files = append(files, file{name: "bin/busybox", mode: 0o755, content: p.Busybox})
	for _, applet := range p.Applets {
		if applet != "busybox" {
			files = append(files, file{name: "bin/" + applet, mode: 0o755, link: "bin/busybox"})
		}
	}
	return append(files,
		text("etc/passwd", passwd), text("etc/group", group), text("var/www/index.html", "ok\n"),
		// Debian's nc has no SIGTERM handler, so as pid 1 it would hang TestBindLowPortNonOpt.
		script("usr/bin/nc", "trap 'exit 143' TERM\n/bin/busybox nc \"$@\" &\nwait $!"),
		// Debian's busybox has neither applet.
		script("usr/bin/pgrep", `exec pidof "$@"`),
		script("usr/bin/ipcs", "exec cat /proc/sysvipc/shm"),
	)
}

// standIn returns what sets an image apart from the base. The name is the last element of its repository.
func (p Programs) standIn(name, tag string) (config ocispec.ImageConfig, files []file, known bool) {
	config = ocispec.ImageConfig{Env: []string{"PATH=/usr/sbin:/usr/bin:/bin"}, Cmd: []string{"sh"}}
	switch {
	case name == "busybox" && tag == "1.29-2":
		// critest masks /bin/ls and expects the shell's complaint, but Debian's
		// shell prefers its applets to PATH. This copy has no applet called ls.
		shell := bytes.Replace(p.Busybox, []byte("\x00ls\x00lsmod\x00"), []byte("\x00lr\x00lsmod\x00"), 1)
		files = []file{{name: "bin/sh", mode: 0o755, content: shell}}
	case name == "busybox":
	case name == "pause":
		config.Cmd, config.User = []string{"/pause"}, "65535:65535"
		files = []file{{name: "pause", mode: 0o755, content: p.Guest}, text(tag, "")}
	case name == "nonewprivs":
		config.Cmd = []string{"/nonewprivs"}
		files = []file{{name: "nonewprivs", mode: 0o4755, content: p.Guest}}
	case name == "nginx", name == "httpd":
		config.Cmd, files = webServer(name, 80)
	case strings.HasPrefix(name, "hostnet-nginx"):
		config.Cmd, files = webServer("nginx", 12003)
	case name == "volume-ownership":
		files = []file{script("bin/bash", `exec /bin/sh "$@"`), {name: "usr/bin/passwd", mode: 0o4755, content: []byte("#!/bin/false\n")}}
	case name == "test-image-predefined-group":
		config.User = "1000"
		files = []file{
			text("etc/passwd", passwd+"default-user:x:1000:1000::/home:/bin/sh\n"),
			text("etc/group", group+"default-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n"),
		}
	case strings.HasPrefix(name, "test-image-user-"):
		users := map[string]string{"uid": "1002", "username": "www-data", "uid-group": "1003:1004", "username-group": "www-data:1004"}
		config.User = users[strings.TrimPrefix(name, "test-image-user-")]
	case name == "test-image-tag": // one image for each tag
		files = []file{text(tag, "")}
	case name == "volume-copy-up", strings.HasPrefix(name, "test-image-"): // one for all tags
		files = []file{text(name, "")}
	default:
		return config, nil, false
	}
	return config, files, true
}

// webServer has what critest looks for: a pid file, the process's name, "master process" in its command line, and a line of log.
func webServer(name string, port int) (command []string, files []file) {
	return []string{"/usr/sbin/" + name, "master process"}, []file{script("usr/sbin/"+name, fmt.Sprintf(`trap 'kill $!; exit 0' TERM INT
echo $$ >/var/run/%[1]s.pid
echo %[1]s starting >&2
/bin/busybox httpd -f -h /var/www -p %[2]d &
wait`, name, port))}
}
