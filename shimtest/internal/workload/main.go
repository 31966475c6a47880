// Workload is the only program in the test image. Its arguments are steps, run in order:
//
//	workload echo ready await go exit 42
//
// After the last step it exits 0. The steps are:
//
//	exit CODE       exit
//	pause           block for ever
//	sleep DURATION  sleep
//	await NAME      block until the file NAME exists in the shared directory
//	mark NAME       append a line to the file NAME in the shared directory
//	stamp NAME      the same, with the time in nanoseconds since 1970 as the line
//	echo TEXT       write a line to stdout
//	print TEXT      write to stdout, with no newline
//	warn TEXT       write a line to stderr
//	count FROM N    write N numbered lines of 16 bytes to stdout
//	count-err FROM N  the same to stderr
//	stream D NAME   write numbered lines from 0, a few at intervals of D, until NAME exists
//	cat             copy stdin to stdout until its end
//	line            copy one line from stdin to stdout
//	show PATH       copy a file to stdout
//	env NAME        write the value of an environment variable
//	ttysize         write the terminal's rows and columns
//	alloc MIB       allocate memory, touch it and keep it
//	burn DURATION   use that much CPU time
//	trap SIGNAL CODE  from now on, exit with CODE on that signal (a name such as TERM)
//	note SIGNAL NAME  from now on, mark NAME on that signal
//	child STEPS     run the steps, given as one argument, in a child, and wait for it
//	background STEPS  the same without waiting; the child keeps stdout and stderr
//
// The shared directory is /shared, or $WORKLOAD_SHARED.
package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// failed is the exit code of a step that could not be done.
const failed = 99

type step struct {
	arguments int
	run       func(args []string)
}

var steps = map[string]step{
	"exit":       {1, func(a []string) { os.Exit(number(a[0])) }},
	"pause":      {0, func([]string) { time.Sleep(1<<63 - 1) }},
	"sleep":      {1, func(a []string) { time.Sleep(must(time.ParseDuration(a[0]))) }},
	"await":      {1, func(a []string) { await(a[0]) }},
	"mark":       {1, func(a []string) { mark(a[0]) }},
	"stamp":      {1, func(a []string) { appendLine(a[0], strconv.FormatInt(time.Now().UnixNano(), 10)) }},
	"echo":       {1, func(a []string) { must(fmt.Println(a[0])) }},
	"print":      {1, func(a []string) { must(fmt.Print(a[0])) }},
	"warn":       {1, func(a []string) { must(fmt.Fprintln(os.Stderr, a[0])) }},
	"count":      {2, func(a []string) { count(os.Stdout, number(a[0]), number(a[1])) }},
	"count-err":  {2, func(a []string) { count(os.Stderr, number(a[0]), number(a[1])) }},
	"stream":     {2, func(a []string) { stream(must(time.ParseDuration(a[0])), a[1]) }},
	"cat":        {0, func([]string) { must(io.Copy(os.Stdout, struct{ io.Reader }{os.Stdin})) }},
	"line":       {0, func([]string) { must(fmt.Print(must(stdin.ReadString('\n')))) }},
	"show":       {1, func(a []string) { must(os.Stdout.Write(must(os.ReadFile(a[0])))) }},
	"env":        {1, func(a []string) { must(fmt.Println(os.Getenv(a[0]))) }},
	"ttysize":    {0, func([]string) { ttySize() }},
	"alloc":      {1, func(a []string) { alloc(number(a[0]) << 20) }},
	"burn":       {1, func(a []string) { burn(must(time.ParseDuration(a[0]))) }},
	"trap":       {2, func(a []string) { onSignal(a[0], func() { os.Exit(number(a[1])) }) }},
	"note":       {2, func(a []string) { onSignal(a[0], func() { mark(a[1]) }) }},
	"child":      {1, func(a []string) { _ = spawn(a[0]).Wait() }},
	"background": {1, func(a []string) { spawn(a[0]) }},
}

var stdin = bufio.NewReader(os.Stdin)

func main() { run(os.Args[1:]) }

func run(args []string) {
	for len(args) > 0 {
		s, known := steps[args[0]]
		if !known || len(args) <= s.arguments {
			check(fmt.Errorf("unknown or incomplete step %q", args[0]))
		}
		s.run(args[1 : 1+s.arguments])
		args = args[1+s.arguments:]
	}
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "workload:", err)
		os.Exit(failed)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func number(text string) int { return must(strconv.Atoi(text)) }

func shared(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("WORKLOAD_SHARED"), "/shared"), name)
}

func exists(name string) bool {
	_, err := os.Stat(shared(name))
	return err == nil
}

func await(name string) {
	for !exists(name) {
		time.Sleep(20 * time.Millisecond)
	}
}

func mark(name string) { appendLine(name, "x") }

func appendLine(name, line string) {
	f := must(os.OpenFile(shared(name), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666))
	must(f.WriteString(line + "\n"))
	check(f.Close())
}

func count(to io.Writer, from, lines int) {
	w := bufio.NewWriterSize(to, 32<<10)
	for i := range lines {
		must(fmt.Fprintf(w, "%015d\n", from+i))
	}
	check(w.Flush())
}

func stream(interval time.Duration, until string) {
	const batch = 8
	for from := 0; !exists(until); from += batch {
		count(os.Stdout, from, batch)
		time.Sleep(interval)
	}
}

func ttySize() {
	size := must(unix.IoctlGetWinsize(0, unix.TIOCGWINSZ))
	must(fmt.Println(size.Row, size.Col))
}

func alloc(size int) {
	memory := must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	for i := 0; i < size; i += os.Getpagesize() {
		memory[i] = 1
	}
}

func burn(cpu time.Duration) {
	for used := (unix.Timespec{}); time.Duration(used.Nano()) < cpu; {
		check(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
	}
}

func onSignal(name string, act func()) {
	sig := unix.SignalNum("SIG" + name)
	if sig == 0 {
		check(errors.New("unknown signal " + name))
	}
	received := make(chan os.Signal, 16)
	signal.Notify(received, sig)
	go func() {
		for range received {
			act()
		}
	}()
}

func spawn(script string) *exec.Cmd {
	cmd := exec.Command(must(os.Executable()), strings.Fields(script)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	check(cmd.Start())
	return cmd
}
