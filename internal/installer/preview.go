package installer

import (
	"fmt"
	"slices"

	"github.com/aymanbagabas/go-udiff"
)

// preview prints what a run would change.
func preview(programs, settings, units []file, config configChange) error {
	differing, err := changes(slices.Concat(programs, settings, units, config.files))
	if err != nil {
		return err
	}
	for _, c := range differing {
		switch {
		case c.to.isAbsent():
			fmt.Println("would remove", c.to.path)
		case slices.Contains(programs, c.to):
			fmt.Println("would write", c.to.path)
		default:
			// Lines of context could show a registry's password.
			diff, err := udiff.ToUnified(c.to.path, c.to.path, c.from.content, udiff.Lines(c.from.content, c.to.content), 0)
			if err != nil {
				return err
			}
			fmt.Printf("would write %s\n%s", c.to.path, diff)
		}
	}
	if len(units) > 0 {
		fmt.Println("would run systemctl daemon-reload")
	}
	if config.needsRestart() {
		fmt.Println("would restart containerd, after which the handler is", config.want)
	} else if len(differing) == 0 {
		fmt.Println("nothing would change")
	}
	return nil
}
