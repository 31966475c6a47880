package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

var errNotDockersOwn = errors.New("dockerd starts no containerd of its own")

// A recoverTarget has the flags that say which containerd to recover. One that was not given is empty.
type recoverTarget struct {
	address, root, config string
	docker                bool
}

func targetOf(cmd *cli.Command) recoverTarget {
	t := recoverTarget{root: cmd.String("root"), docker: cmd.Bool("docker")}
	if cmd.IsSet("address") && cmd.String("address") != "" {
		t.address = address(cmd)
	}
	if cmd.IsSet("config") {
		t.config = cmd.String("config")
	}
	return t
}

func (t recoverTarget) places() (at discovery.Places, err error) {
	if t.config != "" && !exists(t.config) {
		return at, fmt.Errorf("--config: there is no %s", t.config)
	}
	config, read := cmp.Or(t.config, discovery.DefaultConfig), containerdsPlaces
	if t.docker {
		config, read = cmp.Or(t.config, discovery.DefaultDockerConfig), dockersPlaces
	}
	if t.address == "" || t.root == "" || t.config != "" {
		if at, err = read(config); err != nil {
			return at, err
		}
	}
	if t.address != "" && t.address != at.Address {
		if t.root == "" && t.config == "" {
			// The default configuration's root would be another daemon's.
			return at, fmt.Errorf("%s is not the address in %s; give that containerd's --root or --config", t.address, config)
		}
		at.Address, at.TTRPCAddress = t.address, t.address+".ttrpc"
	}
	if t.root != "" {
		if at.Root, err = filepath.Abs(t.root); err != nil {
			return at, err
		}
	}
	if !filepath.IsAbs(at.Address) || !filepath.IsAbs(at.TTRPCAddress) || !filepath.IsAbs(at.Root) {
		return at, fmt.Errorf("%s has a relative path; give --address and --root", config)
	}
	return at, nil
}

func containerdsPlaces(config string) (discovery.Places, error) {
	files, err := discovery.ReadConfig(config)
	if err != nil {
		return discovery.Places{}, fmt.Errorf("read containerd's configuration: %w", err)
	}
	return files.Places(), nil
}

func dockersPlaces(config string) (discovery.Places, error) {
	docker, err := discovery.ReadDockerConfig(config)
	if err != nil {
		return discovery.Places{}, fmt.Errorf("read dockerd's configuration: %w", err)
	}
	if docker.Address() != docker.OwnAddress() {
		return discovery.Places{}, fmt.Errorf("%w, and uses the one at %s", errNotDockersOwn, docker.Address())
	}
	at, err := docker.OwnPlaces()
	if err != nil {
		return at, fmt.Errorf("%w; give --address and --root", err)
	}
	return at, nil
}

// A recoverNote lies beside containerd's socket, and tells doctor when recover last ran, whatever started it.
type recoverNote struct {
	Root, BootID string
	At           uptime.Instant
	// Failure is empty if it succeeded.
	Failure string
}

func recoverNotePath(socket string) string { return socket + ".recovered" }

func leaveRecoverNote(at discovery.Places, failure error) error {
	boot, err := ledgerfile.BootID()
	if err != nil {
		return err
	}
	note := recoverNote{Root: at.Root, BootID: boot, At: uptime.Now()}
	if failure != nil {
		note.Failure = failure.Error()
	}
	// The file is made anew, so that a link in its place is not followed.
	_ = os.Remove(recoverNotePath(at.Address))
	f, err := os.OpenFile(recoverNotePath(at.Address), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, os.ErrExist) {
		return nil // Another recover has just made it.
	} else if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(f).Encode(note), f.Close())
}
