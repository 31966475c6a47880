// Command mutants breaks the packages pod and replay in each of the ways that mutants.txt
// lists, and reports which of those the tests let through. Run it in the module's root.
package main

import (
	_ "embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const root = "./task/internal/"

//go:embed mutants.txt
var list string

// stages are arguments of go test. The first is a part of the second, and spares most mutants the time of that.
var stages = [][]string{
	{"-timeout=1m", "-run=TestSimulation", root + "sim", "-sim.lifecycles=500"},
	{"-timeout=3m", root + "sim", root + "pod", root + "replay"},
}

var (
	indentation = regexp.MustCompile(`(?m)^\t+`)
	// failure matches what a test binary prints when a test fails, panics or times out.
	failure = regexp.MustCompile(`(?m)^(--- FAIL: \w+|panic: .*|fatal error: .*)`)
)

type mutant struct {
	title         string // begins with the file
	before, after []string
}

func main() {
	log.SetFlags(0)
	filter := new(regexp.Regexp)
	flag.TextVar(filter, "run", regexp.MustCompile(""), "try only the mutants whose first line matches")
	flag.Parse()
	mutants, err := parse(list)
	if err != nil {
		log.Fatal(err)
	}
	if mutants = slices.DeleteFunc(mutants, func(m mutant) bool { return !filter.MatchString(m.title) }); len(mutants) == 0 {
		log.Fatalf("no mutant matches %q", filter)
	}
	if failed, err := test(); failed != "" || err != nil {
		log.Fatalf("the tests do not pass without a mutant: %s %v", failed, err)
	}
	if err := score(mutants); err != nil {
		log.Fatal(err)
	}
}

func parse(text string) (mutants []mutant, _ error) {
	for line := range strings.SplitSeq(text, "\n") {
		switch mark, code, _ := strings.Cut(line, " "); {
		case line == "" || mark == "#":
		case strings.HasSuffix(mark, ".go"):
			mutants = append(mutants, mutant{title: line})
		case len(mutants) > 0 && (mark == "-" || mark == "+" || mark == "="):
			m := &mutants[len(mutants)-1]
			if mark != "+" {
				m.before = append(m.before, code)
			}
			if mark != "-" {
				m.after = append(m.after, code)
			}
		default:
			return nil, fmt.Errorf("mutants.txt: cannot read the line %q", line)
		}
	}
	return mutants, nil
}

// score prints each mutant's fate and each package's score. It returns the errors of the mutants that could not be tried.
func score(mutants []mutant) (broken error) {
	tried, killed := map[string]int{}, map[string]int{}
	for _, m := range mutants {
		failed, err := m.try()
		if err != nil {
			broken = errors.Join(broken, fmt.Errorf("%s: %w", m.title, err))
			continue
		}
		pkg := path.Dir(m.file())
		if tried[pkg]++; failed == "" {
			fmt.Printf("SURVIVED %s\n", m.title)
		} else {
			killed[pkg]++
			fmt.Printf("killed   %s (%s)\n", m.title, strings.TrimPrefix(failed, "--- FAIL: "))
		}
	}
	for _, pkg := range slices.Sorted(maps.Keys(tried)) {
		fmt.Printf("%s: %d of %d killed, %d%%\n", pkg, killed[pkg], tried[pkg], 100*killed[pkg]/tried[pkg])
	}
	return broken
}

func (m mutant) file() string { return root + strings.Fields(m.title)[0] }

// try runs the tests with the mutant in an overlay, so that the tree is never changed.
func (m mutant) try() (failed string, _ error) {
	original, err := os.ReadFile(m.file())
	if err != nil {
		return "", err
	}
	source, before := indentation.ReplaceAllString(string(original), ""), strings.Join(m.before, "\n")
	if n := strings.Count(source, before); n != 1 {
		return "", fmt.Errorf("its text is in the file %d times", n)
	}
	source = strings.Replace(source, before, strings.Join(m.after, "\n"), 1)

	dir, err := os.MkdirTemp("", "mutant")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	patched, overlay := filepath.Join(dir, "patched.go"), filepath.Join(dir, "overlay.json")
	replace, _ := json.Marshal(map[string]any{"Replace": map[string]string{m.file(): patched}})
	if err := errors.Join(os.WriteFile(patched, []byte(source), 0o600), os.WriteFile(overlay, replace, 0o600)); err != nil {
		return "", err
	}
	return test("-overlay=" + overlay)
}

// test returns the first failure of a test, if any. Any other failure, as of the build, is an error.
func test(flags ...string) (failed string, _ error) {
	for _, stage := range stages {
		output, err := exec.Command("go", slices.Concat([]string{"test", "-vet=off", "-failfast", "-cpu=1"}, flags, stage)...).CombinedOutput()
		if err == nil {
			continue
		}
		if line := failure.Find(output); line != nil {
			return string(line), nil
		}
		return "", fmt.Errorf("go test: %w\n%.2000s", err, output)
	}
	return "", nil
}
