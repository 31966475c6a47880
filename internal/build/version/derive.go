package version

import (
	_ "embed"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
)

// next is the release that this source leads to.
//
//go:embed VERSION
var next string

func init() {
	if Version != "" {
		return
	}
	module := ""
	if info, ok := debug.ReadBuildInfo(); ok {
		module = info.Main.Version
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				Revision = setting.Value
			}
		}
	}
	Version = derive(strings.Trim(next, "\ufeff \r\n"), module)
}

// derive gives the version that packaging/version.sh would, from Go's version of the module.
// Go does not tell the order of the commits within one second.
func derive(next, module string) string {
	module, dirty := strings.CutSuffix(module, "+dirty")
	module, known := strings.CutPrefix(module, "v")
	if !known {
		return next + "-dev"
	}
	// A commit without a tag is 0.0.0-TIME-HASH, or after a release BASE-0.TIME-HASH.
	if parts := strings.Split(module, "-"); len(parts) == 3 {
		if slices.Compare(numbers(parts[0]), numbers(next)) > 0 {
			next = parts[0]
		}
		module = next + "-dev." + parts[1][strings.LastIndex(parts[1], ".")+1:] + ".0.g" + parts[2]
	} else if dirty {
		return module + "+dirty"
	}
	if dirty {
		module += ".dirty"
	}
	return module
}

func numbers(release string) (all []int) {
	for part := range strings.SplitSeq(release, ".") {
		number, _ := strconv.Atoi(part)
		all = append(all, number)
	}
	return all
}
