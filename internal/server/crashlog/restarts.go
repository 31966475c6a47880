package crashlog

import (
	"bytes"
	"encoding/json"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Restarts returns how many servers have taken the place of another, going by
// the log at path. A server that leaves because it is idle takes the log with it.
func Restarts(path string) int {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0
	}
	defer file.Close()
	content, _ := io.ReadAll(file)
	var l Log
	_ = json.NewDecoder(bytes.NewReader(content[min(len(content), slotSize):])).Decode(&l.history)
	return l.history.Restarts
}
